import { setMaxListeners } from "node:events";
import { setImmediate as nextTurn } from "node:timers/promises";
import type { DescMethod } from "@bufbuild/protobuf";
import {
  AckRequestSchema,
  AckResponseSchema,
  Consumer,
  ExtendRequestSchema,
  NackRequestSchema,
  ReleaseRequestSchema,
} from "../../../gen/gantry/v1/consumer_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { DEFAULTS, LIMITS } from "../../common/model/limits.js";
import type { Channel } from "../../common/rpc/client/channel.js";
import { decode, encode } from "../../common/rpc/codec.js";
import { AckPace, LINGER_MS } from "./ack-pace.js";
import { isTransient } from "../connection/failures.js";
import { retry } from "../connection/retry.js";
import type { Failure } from "./handler-errors.js";
import { DeliveredMessage, inRanges, type Lease, leaseLost, toRanges } from "./lease.js";
import { activeTracing, LINKS_MAX, type Source } from "../tracing.js";
import { type Deferred, deferred, within } from "../waiting.js";

const CALL_TIMEOUT_MS = 10_000;
const NACK_CALLS_AT_ONCE = 16;
/** Keeps a request of scattered leases far below the limit on its size. */
const LEASES_PER_CALL = LIMITS.leasesPerCall / 2;
/** Well below what a stream may have unsettled. */
const GATHERED_BYTES_MAX = DEFAULTS.pullBytes / 8;

/** What is told to the broker together. */
class Round {
  readonly acks: Lease[] = [];
  readonly nacks: Map<string, { failure: Failure; leases: Lease[] }> = new Map();
  readonly releases: Lease[] = [];
  readonly done: Deferred<void> = deferred();
  /** It waits for no more. */
  readonly due: Deferred<void> = deferred();
  isDue: boolean = false;
  ackedBytes: number = 0;

  constructor(
    readonly openedMs: number,
    readonly acksWanted: number,
  ) {}

  hurry(): this {
    if (!this.isDue) this.due.resolve();
    this.isDue = true;
    return this;
  }
}

export interface SettlerListener {
  /** A handler's result came too late. */
  stale(lease: Lease, error: GantryError): void;
  /** The broker refuses to settle at all. */
  refused(error: GantryError): void;
}

/**
 * Tells one broker what became of one stream's leases. Rounds go one at a time, acknowledgements first, so that nothing
 * about a message arrives before the acknowledgement of an earlier one.
 */
export class Settler {
  private readonly channel: Channel;
  private readonly listener: SettlerListener;
  private readonly lifetime: AbortController = new AbortController();
  private readonly pace: AckPace;
  private next: Round | undefined;
  private current: Round | undefined;
  private extension: { leases: (readonly Lease[])[]; stale: Promise<Set<Lease>> } | undefined;

  constructor(
    channel: Channel,
    listener: SettlerListener,
    prefetch: number,
    readonly source: Source,
  ) {
    this.pace = new AckPace(prefetch);
    this.channel = channel;
    this.listener = listener;
    setMaxListeners(0, this.lifetime.signal);
  }

  ack(lease: Lease): void {
    const round = this.round();
    round.ackedBytes += lease.messageEnd - lease.messageStart;
    const isFull = round.acks.push(lease) >= round.acksWanted || round.ackedBytes >= GATHERED_BYTES_MAX;
    if (isFull || lease.outcome) round.hurry();
  }

  nack(lease: Lease, failure: Failure): void {
    const { nacks } = this.round().hurry();
    const kind = `${failure.giveUp} ${failure.delayMs} ${failure.error}`;
    if (!nacks.has(kind)) nacks.set(kind, { failure, leases: [] });
    nacks.get(kind)!.leases.push(lease);
  }

  release(lease: Lease): void {
    this.round().hurry().releases.push(lease);
  }

  /** Resolves once the broker has answered all that was settled so far, or the stream has ended. */
  flushed(): Promise<void> {
    return (this.next?.hurry() ?? this.current)?.done.promise ?? Promise.resolve();
  }

  /**
   * Returns the leases that had already ended. Those asked for in one turn of the event loop share a call, which does
   * not queue behind a round and its wait for the disk.
   */
  async extend(leases: readonly Lease[]): Promise<Set<Lease>> {
    this.extension ??= { leases: [], stale: this.extendSoon() };
    this.extension.leases.push(leases);
    const stale = await this.extension.stale;
    return new Set(leases.filter((lease: Lease): boolean => stale.has(lease)));
  }

  async leave(members: string[]): Promise<void> {
    await this.call(Consumer.method.release, encode(ReleaseRequestSchema, { members }), []);
  }

  /** The stream has ended, and its leases with it. */
  close(): void {
    this.lifetime.abort();
  }

  private async extendSoon(): Promise<Set<Lease>> {
    await nextTurn();
    const leases = [...new Set(this.extension!.leases.flat())];
    this.extension = undefined;
    const request = encode(ExtendRequestSchema, { ranges: toRanges(leases) });
    return (await this.call(Consumer.method.extend, request, leases)).stale;
  }

  private round(): Round {
    if (this.next) return this.next;
    if (!this.current) setImmediate((): void => void this.run());
    const nowMs = performance.now();
    return (this.next = new Round(nowMs, this.pace.batchSize(nowMs)));
  }

  private async run(): Promise<void> {
    for (let round = this.next; round; round = this.next) {
      this.current = round;
      const lingerMs = round.openedMs + LINGER_MS - performance.now();
      if (!round.isDue && lingerMs > 0) await within(round.due.promise, lingerMs, this.lifetime.signal);
      this.next = undefined;
      this.pace.sent(round.acks.length);
      await this.send(round);
      round.done.resolve();
    }
    this.current = undefined;
  }

  private async send({ acks, nacks, releases }: Round): Promise<void> {
    for (let start = 0; start < acks.length; start += LEASES_PER_CALL) {
      const leases = acks.slice(start, start + LEASES_PER_CALL);
      await this.settle(Consumer.method.ack, encode(AckRequestSchema, { ranges: toRanges(leases) }), leases);
    }
    const kinds = nacks.values();
    const sendNacks = async (): Promise<void> => {
      for (const { failure, leases } of kinds) {
        const delayMs = failure.delayMs === undefined ? undefined : BigInt(failure.delayMs);
        const request = encode(NackRequestSchema, { ...failure, delayMs, ranges: toRanges(leases) });
        await this.settle(Consumer.method.nack, request, leases);
      }
    };
    await Promise.all(Array.from({ length: Math.min(nacks.size, NACK_CALLS_AT_ONCE) }, sendNacks));
    if (releases.length === 0) return;
    await this.settle(Consumer.method.release, encode(ReleaseRequestSchema, { ranges: toRanges(releases) }), releases);
  }

  private async settle(method: DescMethod, request: Buffer, leases: readonly Lease[]): Promise<void> {
    const tracing = activeTracing();
    if (!tracing) return void (await this.settleUntraced(method, request, leases));
    const linked = leases.slice(0, LINKS_MAX).map((lease) => new DeliveredMessage(lease));
    await tracing.settle(method.localName, this.source, linked, leases.length, () =>
      this.settleUntraced(method, request, leases),
    );
  }

  /** Returns the error of the leases that were lost, if any were. */
  private async settleUntraced(
    method: DescMethod,
    request: Buffer,
    leases: readonly Lease[],
  ): Promise<GantryError | undefined> {
    const { stale, inDoubt } = await this.call(method, request, leases);
    let error: GantryError | undefined;
    for (const lease of leases) {
      if (stale.size === 0 || !stale.has(lease)) {
        lease.outcome?.resolve();
        continue;
      }
      error ??= leaseLost(
        inDoubt ? "the broker's answer to its result never came" : "its result came too late",
        inDoubt,
      );
      if (lease.outcome) lease.outcome.reject(error);
      // A broken stream is reported once, not for each of its messages.
      else if (method === Consumer.method.ack && !inDoubt && !this.lifetime.signal.aborted)
        this.listener.stale(lease, error);
    }
    return error;
  }

  /** Tries until the broker answers or the stream ends, after which every lease is stale. */
  private async call(
    method: DescMethod,
    request: Buffer,
    leases: readonly Lease[],
  ): Promise<{ stale: Set<Lease>; inDoubt: boolean }> {
    const { signal } = this.lifetime;
    let inDoubt = false;
    const attempt = async (): Promise<Set<Lease>> => {
      const response = await this.channel.unaryRaw(method, request, { timeoutMs: CALL_TIMEOUT_MS, signal });
      // The four responses have the same one field.
      return inRanges(leases, decode(AckResponseSchema, response).stale);
    };
    const shouldRetry = (error: GantryError): boolean => {
      inDoubt ||= error.outcomeUnknown;
      if (!signal.aborted && !isTransient(error) && !error.retryable) this.listener.refused(error);
      return true;
    };
    const all = (): Set<Lease> => new Set(leases);
    const stale = signal.aborted ? all() : await retry(attempt, { shouldRetry, signals: [signal] }).catch(all);
    return { stale, inDoubt };
  }
}
