/** Puts acknowledgements, with what their messages emitted, into settlements that keep within the broker's limits. */
import type { EncodedEntry } from "../../../common/model/encoding/settle-frames.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { Emitted } from "../emitted.js";
import { type NamedRange, toRanges } from "./lease-ranges.js";
import { appendSpan, type Span } from "../leased-run.js";
import type { SettleAction } from "./settle-stream.js";

/** A message that emits more has a settlement to itself. */
const SETTLEMENT_BYTES = 1024 * 1024;

export interface SettlementPart {
  readonly ranges: NamedRange[];
  readonly action: SettleAction;
}

class Part {
  private readonly spans: Span[] = [];
  private readonly emissions: Map<string, { entries: EncodedEntry[]; sources: number[] }> = new Map();
  private leases: number = 0;
  private messages: number = 0;
  private bytes: number = 0;

  takes(emitted: Emitted | undefined): boolean {
    if (this.leases === 0) return true;
    if (this.leases === LIMITS.batchMessages || this.bytes + (emitted?.bytes ?? 0) > SETTLEMENT_BYTES) return false;
    const count = emitted?.entries.length ?? 0;
    if (this.messages + count > LIMITS.batchMessages) return false;
    if (this.emissions.size + count <= LIMITS.atomicTopics) return true;
    return (
      this.emissions.size + [...emitted!.topics()].filter((topic) => !this.emissions.has(topic)).length <=
      LIMITS.atomicTopics
    );
  }

  add({ run }: Span, index: number, emitted: Emitted | undefined): void {
    appendSpan(this.spans, run, index, index + 1);
    const source = this.leases++;
    if (!emitted) return;
    this.messages += emitted.entries.length;
    this.bytes += emitted.bytes;
    for (const entry of emitted.entries) {
      let emission = this.emissions.get(entry.topic);
      if (!emission) this.emissions.set(entry.topic, (emission = { entries: [], sources: [] }));
      emission.entries.push(entry);
      emission.sources.push(source);
    }
  }

  finish(): SettlementPart {
    const ranges = toRanges(this.spans);
    return { ranges, action: { case: "ackAndSend", value: { ranges, emissions: this.emissions } } };
  }
}

/** The order of `toRanges`, which sources count by. A member's leases rise along each sequence, so that keeps its order. */
function byLease(a: Span, b: Span): number {
  const [one, other] = [a.run.member.handle, b.run.member.handle];
  if (one !== other) return one < other ? -1 : 1;
  return a.run.firstLease + a.from - (b.run.firstLease + b.from);
}

/** The size of what these messages have emitted. */
export function emittedBytes({ run, from, to }: Span): number {
  let bytes = 0;
  for (let index = from; index < to; index++) bytes += run.emitted?.[index]?.bytes ?? 0;
  return bytes;
}

/** Takes the emitted messages out of their runs. */
export function emittingAcks(spans: readonly Span[]): SettlementPart[] {
  const parts = [new Part()];
  for (const span of spans.toSorted(byLease)) {
    const all = span.run.emitted;
    for (let index = span.from; index < span.to; index++) {
      const emitted = all?.[index];
      if (emitted) all[index] = undefined;
      if (!parts.at(-1)!.takes(emitted)) parts.push(new Part());
      parts.at(-1)!.add(span, index, emitted);
    }
  }
  return parts.map((part) => part.finish());
}
