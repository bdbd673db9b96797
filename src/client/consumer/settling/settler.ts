/**
 * Tells the broker what became of one Pull stream's leases. It gathers them in rounds and sends each round's
 * acknowledgements first, so that nothing about a message arrives before the acknowledgement of an earlier one.
 */
import type { RefusedLeases } from "../../../../gen/gantry/v1/consumer_pb.js";
import { errorFromProto } from "../../../common/model/encoding/error-proto.js";
import type { GantryError } from "../../../common/model/errors.js";
import { DEFAULTS } from "../../../common/model/limits.js";
import type { Channel } from "../../../common/rpc/client/channel.js";
import type { Delivery } from "../../messages/types.js";
import { activeTracing, LINKS_MAX, type Source } from "../../tracing.js";
import { type Deferred, deferred } from "../../waiting.js";
import { AckPace, LINGER_MS } from "./ack-pace.js";
import { emittedBytes, emittingAcks, type SettlementPart } from "./emitting-acks.js";
import type { Failure } from "../handler-errors.js";
import { partsInRanges, type NamedRange, toRanges } from "./lease-ranges.js";
import {
  appendSpan,
  DeliveredMessage,
  type LeasedRun,
  leaseLost,
  type LeaseSettler,
  type Span,
} from "../leased-run.js";
import { type SettleAction, type SettlementSender, SharedSettleStream } from "./settle-stream.js";

/** A round goes out while earlier ones wait for the disk, but a slow disk makes rounds larger rather than more. */
const ROUNDS_IN_FLIGHT_MAX = 4;
/** Keeps a request of scattered leases far below the limit on its size. */
const RANGES_PER_SETTLEMENT = 8192;
/** Well below what a stream may have unsettled. */
const GATHERED_BYTES_MAX = DEFAULTS.pullBytes / 8;

function partsOf(spans: readonly Span[], actionFor: (ranges: NamedRange[]) => SettleAction): SettlementPart[] {
  const parts: SettlementPart[] = [];
  for (const left = toRanges(spans); left.length > 0;) {
    const ranges = left.splice(0, RANGES_PER_SETTLEMENT);
    parts.push({ ranges, action: actionFor(ranges) });
  }
  return parts;
}

/** Leases that are settled in the same way. */
class Batch {
  readonly spans: Span[] = [];
  /** Messages whose callers wait to hear how it went. */
  readonly awaited: { span: Span; outcome: Deferred<void> }[] = [];
  /** The size of the messages that go with these acknowledgements. */
  emittedBytes: number = 0;

  constructor(
    readonly kind: "ack" | "nack" | "defer" | "release",
    readonly failure?: Failure,
  ) {}

  add(run: LeasedRun, from: number, to: number, outcome: Deferred<void> | undefined): void {
    if (outcome) this.awaited.push({ span: { run, from, to }, outcome });
    else appendSpan(this.spans, run, from, to);
  }

  get all(): Span[] {
    return this.awaited.length === 0 ? this.spans : this.spans.concat(this.awaited.map(({ span }) => span));
  }

  parts(spans: readonly Span[]): SettlementPart[] {
    return this.emittedBytes > 0 ? emittingAcks(spans) : partsOf(spans, (ranges) => this.actionFor(ranges));
  }

  private actionFor(ranges: NamedRange[]): SettleAction {
    if (!this.failure) return { case: this.kind, value: { ranges } } as SettleAction;
    const { error, giveUp, delayMs } = this.failure;
    const delay = delayMs === undefined ? undefined : BigInt(delayMs);
    if (this.kind === "defer") return { case: "defer", value: { ranges, delayMs: delay } };
    return { case: "nack", value: { ranges, error, giveUp, delayMs: delay } };
  }
}

/** What is told to the broker together. */
class Round {
  readonly acks: Batch = new Batch("ack");
  readonly nacks: Map<string, Batch> = new Map();
  readonly releases: Batch = new Batch("release");
  /** Resolves once this round and all before it have been answered. */
  readonly done: Deferred<void> = deferred();
  ackedCount: number = 0;
  ackedBytes: number = 0;
  /** The round waits for no more settlements. */
  isDue: boolean = false;
  linger: NodeJS.Timeout | undefined = undefined;

  constructor(readonly acksWanted: number) {}
}

export interface SettlerListener extends SettlementSender {
  /** A handler's result came too late, or what it emitted was refused. */
  stale(run: LeasedRun, index: number, error: GantryError): void;
  /** Counts the bytes of emitted messages that wait for the broker's answer. They are negative when it has come. */
  countEmitted(bytes: number): void;
}

/** The first few messages of the spans, which a trace links to. */
function firstDeliveries(spans: readonly Span[]): Delivery[] {
  const deliveries: Delivery[] = [];
  for (const { run, from, to } of spans) {
    for (let index = from; index < to && deliveries.length < LINKS_MAX; index++)
      deliveries.push(new DeliveredMessage(run, index));
  }
  return deliveries;
}

export class Settler implements LeaseSettler, SettlementSender {
  private readonly stream: SharedSettleStream;
  private readonly pace: AckPace;
  private next: Round | undefined;
  private lastDone: Promise<void> = Promise.resolve();
  private roundsInFlight: number = 0;
  private isClosed: boolean = false;

  constructor(
    channel: Channel,
    private readonly listener: SettlerListener,
    prefetch: number,
    readonly source: Source,
  ) {
    this.pace = new AckPace(prefetch);
    this.stream = SharedSettleStream.join(channel, this);
  }

  ack(run: LeasedRun, from: number, to: number, outcome?: Deferred<void>): void {
    const round = this.next ?? this.openRound();
    round.acks.add(run, from, to, outcome);
    round.ackedCount += to - from;
    if (run.emitted) {
      const bytes = emittedBytes({ run, from, to });
      round.acks.emittedBytes += bytes;
      this.listener.countEmitted(bytes);
    }
    if (round.isDue) return;
    round.ackedBytes += Math.ceil((run.byteLength * (to - from)) / run.count);
    if (
      outcome ||
      round.ackedCount >= round.acksWanted ||
      Math.max(round.ackedBytes, round.acks.emittedBytes) >= GATHERED_BYTES_MAX
    )
      this.hurry(round);
    else round.linger ??= setTimeout((): Round => this.hurry(round), LINGER_MS);
  }

  nack(run: LeasedRun, index: number, failure: Failure, outcome?: Deferred<void>): void {
    const { nacks } = this.hurry(this.next ?? this.openRound());
    const kind = `${failure.isDeferral} ${failure.giveUp} ${failure.delayMs} ${failure.error}`;
    let batch = nacks.get(kind);
    if (!batch) nacks.set(kind, (batch = new Batch(failure.isDeferral ? "defer" : "nack", failure)));
    batch.add(run, index, index + 1, outcome);
  }

  release({ run, from, to }: Span, outcome?: Deferred<void>): void {
    this.hurry(this.next ?? this.openRound()).releases.add(run, from, to, outcome);
  }

  flushed(): Promise<void> {
    return this.next ? this.hurry(this.next).done.promise : this.lastDone;
  }

  /** An extension goes out at once, and does not wait behind the rounds. */
  async extend(spans: readonly Span[]): Promise<Span[]> {
    const { staleIn } = await this.submit(partsOf(spans, (ranges) => ({ case: "extend", value: { ranges } })));
    return staleIn ? spans.flatMap(staleIn) : [];
  }

  /** For leases that have not arrived, and may not exist. */
  extendUnseen(ranges: NamedRange[]): void {
    void this.stream.submit(this, { case: "extend", value: { ranges } });
  }

  async leave(members: string[]): Promise<void> {
    await this.stream.submit(this, { case: "release", value: { members } });
  }

  refused(error: GantryError): void {
    if (!this.isClosed) this.listener.refused(error);
  }

  /** The Pull stream has ended, and its leases with it. */
  close(): void {
    this.isClosed = true;
    this.stream.leave(this);
    if (this.next) this.hurry(this.next);
  }

  private openRound(): Round {
    return (this.next = new Round(this.pace.batchSize(performance.now())));
  }

  private hurry(round: Round): Round {
    if (round.isDue) return round;
    round.isDue = true;
    clearTimeout(round.linger);
    this.stream.flushSoon((): void => this.sendDueRound());
    return round;
  }

  private sendDueRound(): void {
    const round = this.next;
    if (!round?.isDue || this.roundsInFlight >= ROUNDS_IN_FLIGHT_MAX) return;
    this.next = undefined;
    this.roundsInFlight++;
    this.pace.sent(round.ackedCount);
    const answers = [round.acks, ...round.nacks.values(), round.releases].map((batch) => this.settle(batch));
    const earlier = this.lastDone;
    this.lastDone = round.done.promise;
    void Promise.all([earlier, ...answers]).then((): void => {
      this.roundsInFlight--;
      round.done.resolve();
      this.sendDueRound();
    });
  }

  private settle(batch: Batch): Promise<unknown> | undefined {
    const spans = batch.all;
    if (spans.length === 0) return undefined;
    const tracing = activeTracing();
    if (!tracing) return this.settleUntraced(batch, spans);
    const count = spans.reduce((sum, { from, to }) => sum + to - from, 0);
    return tracing.settle(batch.kind, this.source, firstDeliveries(spans), count, () =>
      this.settleUntraced(batch, spans),
    );
  }

  /** Returns the error of the leases that were lost, if any were. */
  private async settleUntraced(batch: Batch, spans: readonly Span[]): Promise<GantryError | undefined> {
    const { staleIn, refused, outcomeUnknown } = await this.submit(batch.parts(spans));
    if (batch.emittedBytes > 0) this.listener.countEmitted(-batch.emittedBytes);
    if (refused.length > 0) await Promise.all(refused.map((some) => this.failRefused(batch, some)));
    if (!staleIn) return void batch.awaited.forEach(({ outcome }) => outcome.resolve());
    const why = outcomeUnknown ? "the broker's answer to its result never came" : "its result came too late";
    const error = leaseLost(why, outcomeUnknown);
    for (const { span, outcome } of batch.awaited) {
      if (staleIn(span).length > 0) outcome.reject(error);
      else outcome.resolve();
    }
    // A broken stream is reported once, not for each of its messages.
    if (batch.kind !== "ack" || outcomeUnknown || this.isClosed) return error;
    for (const { run, from, to } of batch.spans.flatMap(staleIn)) {
      for (let index = from; index < to; index++) this.listener.stale(run, index, error);
    }
    return error;
  }

  /** The handlers have returned, but what they emitted cannot be sent, so their attempts have failed. */
  private async failRefused({ spans, awaited }: Batch, { leases, error: given }: RefusedLeases): Promise<void> {
    const error = errorFromProto(given!);
    await this.stream.submit(this, {
      case: "nack",
      value: { leases, error: `An emitted message was refused: ${error.message}` },
    });
    const refusedIn = partsInRanges(leases.map((first) => ({ first, count: 1 })));
    for (const { span, outcome } of awaited) if (refusedIn(span).length > 0) outcome.reject(error);
    for (const { run, from, to } of spans.flatMap(refusedIn)) {
      for (let index = from; index < to; index++) this.listener.stale(run, index, error);
    }
  }

  /** `staleIn` is undefined if no lease was stale. Once the Pull stream has ended, all are. */
  private async submit(parts: readonly SettlementPart[]): Promise<{
    staleIn: ((span: Span) => Span[]) | undefined;
    refused: RefusedLeases[];
    outcomeUnknown: boolean;
  }> {
    const answers = await Promise.all(parts.map(({ action }) => this.stream.submit(this, action)));
    const stale = answers.flatMap((answer, index): readonly NamedRange[] => answer.stale ?? parts[index]!.ranges);
    const refused = answers.flatMap((answer) => answer.refused ?? []);
    const outcomeUnknown = answers.some((answer) => answer.outcomeUnknown);
    return { staleIn: stale.length > 0 ? partsInRanges(stale) : undefined, refused, outcomeUnknown };
  }
}
