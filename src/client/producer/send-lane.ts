/**
 * Sends to one shard as numbered frames on one stream, each topic's messages in order.
 *
 * The shard stores a frame only after the one before it, unless `first_pending` says that the one before is given up.
 * So a frame is given up only together with all that left after it, or when its topics are deleted, and no message
 * overtakes another of its topic.
 */
import { randomBytes } from "node:crypto";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { Health } from "../../../gen/grpc/health/v1/health_pb.js";
import { GantryError, invariant, withOutcome } from "../../common/model/errors.js";
import type { Channel, ClientStream } from "../../common/rpc/client/channel.js";
import type { Connection } from "../connection/connection.js";
import { isTransient, neverLeft } from "../connection/failures.js";
import { Fifo } from "../../common/util/fifo.js";
import { Arena } from "./arena.js";
import { isPending, type PendingSend, type SendLedger } from "./pending-send.js";
import { byTopic, decodeResults, encodeFrame, frameBytesMax, framedBytesMax } from "./send-frames.js";
import type { Receipt } from "../types.js";
import { Backoff } from "../connection/retry.js";
import { streamEnded } from "../connection/watched-stream.js";

/**
 * A frame costs the client, the broker and the disk about the same whatever its size. At 128 KiB, sends were a fifth
 * slower.
 */
const FRAME_BYTES = 512 * 1024;
const FRAME_MESSAGES = 1024;
/** A long backlog goes in frames of more messages, as long as it fills this many. */
const BACKLOG_FRAMES = 3;
const FRAME_MESSAGES_MAX = 4096;
/** Enough that the client, the broker and its disk each have a batch to work on. */
const FRAMES_IN_FLIGHT_MAX = 16;
/** Past this many in flight only full frames leave, so frames grow with the load and a lone send never waits. */
const SHORT_FRAMES_IN_FLIGHT_MAX = 2;
/**
 * Each topic in a frame costs the shard at least one run. So a busy lane of several topics gathers this many frames'
 * worth of sends, and sorts them by topic before it cuts them into frames.
 */
const GATHERED_FRAMES = 4;
/** The most that is sorted at once. It bounds how far a send falls behind later ones of other topics. */
const SORTED_MAX = { bytes: 2 * GATHERED_FRAMES * FRAME_BYTES, sends: 2 * GATHERED_FRAMES * FRAME_MESSAGES };
const PROBE_TIMEOUT_MS = 1000;
/** nginx counts a whole stream against its limit on a request's body, which is 1 MiB by default. */
const PROXIED_STREAM_BYTES = 1_000_000;

/** Once written, its number and its messages never change: the shard knows a resend by the number alone. */
interface Frame {
  readonly number: number;
  readonly sends: readonly PendingSend[];
  /** The order keys of its sends that the broker may refuse alone. No later frame has one until this is answered. */
  readonly keysAtRisk: ReadonlySet<string> | undefined;
  readonly firstTryMs: number;
  /** An earlier try went unanswered, so no later refusal proves that it is not stored. */
  mayBeStored: boolean;
  /** Holds its latest try, which the transport may read until that is answered. */
  buffer?: Buffer;
}

function hasKey(sets: readonly ReadonlySet<string>[], orderKey: string): boolean {
  return sets.some((keys: ReadonlySet<string>): boolean => keys.has(orderKey));
}

export interface LaneOwner {
  readonly connection: Connection;
  readonly ledger: SendLedger;
  readonly topicCount: number;
  /** No new frame may leave. */
  readonly holding: boolean;
  /** The broker has answered these sends with an error, which is their `refusal`. */
  refused(sends: readonly PendingSend[]): void;
  /** These sends cannot be completed: fail them, and the later ones with their order keys. */
  failed(sends: readonly PendingSend[], error: GantryError): void;
  /** Asks again who leads the shard, by way of this topic if one is named. */
  refreshRoute(shard: number, topic?: string): void;
}

export class SendLane {
  readonly arena: Arena;
  /** Why the last try failed, until one succeeds. */
  lastError: GantryError | undefined;
  channel: Channel | undefined;
  private readonly producer: Buffer = randomBytes(16);
  private readonly unsent: Fifo<PendingSend> = new Fifo();
  private unsentBytes: number = 0;
  /** This many of the first unsent sends are sorted by topic. */
  private sortedCount: number = 0;
  /** Unanswered, oldest first. */
  private frames: Frame[] = [];
  /** What has been written to the current stream. The unanswered ones are the first of `frames`. */
  private written: { frames: number; bytes: number; unanswered: number } = { frames: 0, bytes: 0, unanswered: 0 };
  /** Lowered when a proxy refuses a stream as too large. */
  private streamBytesMax: number = Infinity;
  private nextNumber: number = 1;
  private stream: ClientStream | undefined;
  private flushing: NodeJS.Immediate | undefined;
  private retryTimer: NodeJS.Timeout | undefined;
  private unreachable: boolean = false;
  private probing: boolean = false;
  private readonly backoff: Backoff = new Backoff();
  private failingSinceMs: number = 0;
  private silentTicks: number = 0;

  constructor(
    private readonly owner: LaneOwner,
    readonly shard: number,
  ) {
    this.arena = new Arena(owner.ledger.spares);
  }

  get isEmpty(): boolean {
    return this.unsent.size === 0 && !this.hasPendingFrames;
  }

  get hasPendingFrames(): boolean {
    return this.frames.some((frame: Frame): boolean => frame.sends.some(isPending));
  }

  add(send: PendingSend): void {
    this.unsent.push(send);
    this.unsentBytes += send.end - send.start;
    this.wake();
  }

  /** Flushes once the sends of this turn of the event loop have gathered. */
  wake(): void {
    this.flushing ??= setImmediate((): void => {
      this.flushing = undefined;
      this.flush();
    });
  }

  /** Calls `visitor` for every send, each topic's in call order, and then drops the unsent ones that it has settled. */
  visit(visitor: (send: PendingSend, mayBeStored: boolean) => void): void {
    for (const frame of this.frames) for (const send of frame.sends) visitor(send, true);
    const unsent = this.unsent.toArray();
    for (const send of unsent) visitor(send, false);
    this.setUnsent(unsent);
  }

  takeUnsent(): PendingSend[] {
    const unsent = this.unsent.toArray();
    this.setUnsent([]);
    return unsent;
  }

  /** Once a second. A frozen leader breaks no stream: only the name server can say that it has been replaced. */
  tick(): void {
    // With nothing left to send, no try would ever show that the outage is over.
    if (this.isEmpty && !this.retryTimer) this.lastError = undefined;
    if (this.frames.length === 0) this.silentTicks = 0;
    else if (++this.silentTicks > 1) {
      if (this.stream) this.owner.connection.noteStall(this.channel!);
      this.owner.refreshRoute(this.shard);
    }
  }

  followLeader(): void {
    if (!this.channel || !this.owner.connection.hasMoved(this.shard, this.channel)) return;
    this.backoff.resetDelay();
    this.silentTicks = 0;
    if (this.probing) return;
    if (this.stream) for (const frame of this.frames) frame.mayBeStored = true;
    this.dropStream();
    clearTimeout(this.retryTimer);
    this.retryTimer = undefined;
    this.unreachable = false;
    this.wake();
  }

  close(): void {
    clearImmediate(this.flushing);
    clearTimeout(this.retryTimer);
    // A server drops a connection that cancels many streams at once.
    if (this.frames.length > 0) this.dropStream();
    this.stream?.end();
    this.stream = undefined;
  }

  private flush(): void {
    if (this.retryTimer) return;
    if (!this.stream && !this.open()) return;
    if (!this.writeFrames()) return;
    while (this.unsent.size > 0 && !this.owner.holding) {
      const isGathering = this.sortedCount === 0 && this.owner.topicCount > 1;
      const isFull = this.fills(isGathering ? GATHERED_FRAMES : 1);
      if (this.frames.length >= (isFull ? FRAMES_IN_FLIGHT_MAX : SHORT_FRAMES_IN_FLIGHT_MAX)) return;
      if (isGathering && this.fills(1)) this.sortUnsent();
      const { sends, keysAtRisk } = this.takeNextFrame();
      if (sends.length === 0) return;
      this.sortedCount = Math.max(0, this.sortedCount - sends.length);
      const frame = { number: this.nextNumber++, sends, keysAtRisk, firstTryMs: performance.now(), mayBeStored: false };
      this.frames.push(frame);
      if (!this.writeFrames()) return;
    }
  }

  private fills(frameCount: number): boolean {
    return this.unsentBytes >= frameCount * FRAME_BYTES || this.unsent.size >= frameCount * FRAME_MESSAGES;
  }

  private sortUnsent(): void {
    const { unsent } = this;
    const sends: PendingSend[] = [];
    for (let bytes = 0; bytes < SORTED_MAX.bytes && sends.length < Math.min(unsent.size, SORTED_MAX.sends);) {
      const send = unsent.at(sends.length)!;
      bytes += send.end - send.start;
      sends.push(send);
    }
    unsent.replaceFirst(byTopic(sends));
    this.sortedCount = sends.length;
  }

  private takeNextFrame(): Pick<Frame, "sends" | "keysAtRisk"> {
    const awaited = this.frames.flatMap((frame: Frame) => frame.keysAtRisk ?? []);
    let keysAtRisk: Set<string> | undefined;
    const sends: PendingSend[] = [];
    let bytes = 0;
    let previous: PendingSend | undefined;
    let isMixed = false;
    const countMax = Math.min(FRAME_MESSAGES_MAX, Math.max(FRAME_MESSAGES, this.unsent.size / BACKLOG_FRAMES));
    for (let send = this.unsent.at(0); send && sends.length < countMax; send = this.unsent.at(0)) {
      bytes += framedBytesMax(send, previous);
      if (previous && bytes > FRAME_BYTES) break;
      const { orderKey } = send;
      if (awaited.length > 0 && hasKey(awaited, orderKey)) break;
      if (send.mayBeRefused && orderKey !== "") (keysAtRisk ??= new Set()).add(orderKey);
      if (previous && previous.topic !== send.topic) isMixed = true;
      this.unsentBytes -= send.end - send.start;
      sends.push((previous = this.unsent.shift()!));
    }
    return { sends: isMixed ? byTopic(sends) : sends, keysAtRisk };
  }

  /** Writes the frames that the stream lacks. False if it is full: once all are answered, a new one takes the rest. */
  private writeFrames(): boolean {
    const { written } = this;
    for (let frame = this.frames[written.unanswered]; frame; frame = this.frames[written.unanswered]) {
      const bytes = frameBytesMax(frame.sends);
      if (written.frames > 0 && written.bytes + bytes > this.streamBytesMax) {
        if (written.unanswered > 0) return false;
        this.stream!.end();
        this.stream = undefined;
        this.wake();
        return false;
      }
      this.write(frame, bytes);
      written.frames++;
      written.unanswered++;
      written.bytes += bytes;
    }
    return true;
  }

  private write(frame: Frame, bytesMax: number): void {
    const { number, sends, firstTryMs, mayBeStored } = frame;
    const { ledger } = this.owner;
    const { producer, shard } = this;
    const firstPending = this.frames[0]!.number;
    const resendAgeMs = mayBeStored ? Math.max(1, Math.ceil(performance.now() - firstTryMs)) : 0;
    frame.buffer = ledger.spares.take(bytesMax);
    this.stream!.write(encodeFrame(sends, { producer, shard, number, firstPending, resendAgeMs }, frame.buffer));
  }

  /** Opens a stream if there is anything to send. */
  private open(): boolean {
    if (!this.hasPendingFrames) this.frames = [];
    if (this.isEmpty) return false;
    try {
      this.channel = this.owner.connection.channelFor(this.shard);
      const stream: ClientStream = this.channel.duplexRaw(Producer.method.sendStream, {
        message: (bytes: Buffer): void => this.receive(bytes),
        end: (error: GantryError | undefined): void => {
          if (this.stream === stream) this.broken(error ?? streamEnded(this.channel!));
        },
      });
      this.stream = stream;
    } catch (caught) {
      this.retryLater(GantryError.from(caught));
      return false;
    }
    this.written = { frames: 0, bytes: 0, unanswered: 0 };
    return true;
  }

  private receive(bytes: Buffer): void {
    const results = decodeResults(bytes, this.shard);
    this.silentTicks = 0;
    this.owner.connection.noteAnswer(this.channel!);
    if (!Array.isArray(results)) return this.batchFailed(results.error, results.topic || undefined);
    const sends = this.frames[0]?.sends;
    invariant(sends?.length === results.length, "a response does not match its batch", { results: results.length });
    const { buffer, mayBeStored } = this.frames.shift()!;
    this.owner.ledger.spares.giveBack(buffer!);
    this.written.unanswered--;
    this.lastError = undefined;
    this.backoff.resetDelay();
    const refused: PendingSend[] = [];
    for (let index = 0; index < sends.length; index++) {
      const send = sends[index]!;
      const result: Receipt | GantryError = results[index]!;
      if (result instanceof GantryError && mayBeStored && result.code === "TOPIC_NOT_FOUND") {
        // If the topic is made again, later frames may reach it before another try could.
        this.owner.ledger.fail(send, result);
      } else if (result instanceof GantryError) {
        send.refusal = result;
        refused.push(send);
      } else {
        this.arena.release(send.slab);
        this.owner.ledger.succeed(send, result);
      }
    }
    if (refused.length > 0) this.owner.refused(refused);
    if (this.unsent.size > 0 || this.frames.length > this.written.unanswered) this.wake();
  }

  /** The oldest frame failed as a whole. If that was because of one `topic`, the others are sent again. */
  private batchFailed(error: GantryError, topic?: string): void {
    this.dropStream();
    const oldest = this.frames[0];
    if (!oldest) return this.wake();
    if (oldest.mayBeStored || error.outcomeUnknown) return this.handleUnknownOutcome(error, topic);
    // The shard has not stored this frame's number, so it refuses later frames too. They are resent with new numbers.
    if (isTransient(error)) {
      this.requeue(0);
      return this.retryLater(this.owner.connection.noteFailure(this.channel!, error), topic);
    }
    const isRefused = (send: PendingSend): boolean => topic === undefined || send.topic.name === topic;
    const refused = oldest.sends.filter(isRefused);
    this.frames[0] = { ...oldest, sends: oldest.sends.filter((send: PendingSend): boolean => !isRefused(send)) };
    this.requeue(0);
    for (const send of refused) send.refusal = error;
    this.owner.refused(refused);
  }

  private broken(error: GantryError): void {
    if (error.code === "LIMIT_EXCEEDED" && this.written.frames > 1) {
      // The frames were too large only together, and the first of them may have been stored.
      this.streamBytesMax = Math.min(PROXIED_STREAM_BYTES, this.streamBytesMax / 2);
      this.stream = undefined;
      for (const frame of this.frames) frame.mayBeStored = true;
      return this.wake();
    }
    if (!isTransient(error)) return this.batchFailed(error);
    this.stream = undefined;
    if (!neverLeft(error)) return this.handleUnknownOutcome(error);
    const firstNew = this.frames.findIndex((frame: Frame): boolean => !frame.mayBeStored);
    if (firstNew >= 0) {
      this.nextNumber = this.frames[firstNew]!.number;
      this.requeue(firstNew);
    }
    this.unreachable = true;
    this.retryLater(this.owner.connection.noteFailure(this.channel!, error));
  }

  /** A frame that is written counts as possibly stored, so none is written for as long as the leader is unreachable. */
  private async probe(): Promise<void> {
    const { connection } = this.owner;
    let lastError: GantryError | undefined;
    let channel: Channel | undefined;
    this.probing = true;
    try {
      channel = this.channel = connection.channelFor(this.shard);
      await channel.unary(Health.method.check, {}, { timeoutMs: PROBE_TIMEOUT_MS });
    } catch (caught) {
      const error = GantryError.from(caught);
      if (!channel) lastError = error;
      else if (neverLeft(error)) lastError = connection.noteFailure(channel, error);
    }
    this.probing = false;
    this.retryTimer = undefined;
    if (lastError) return this.retryLater(lastError);
    this.unreachable = false;
    this.flush();
  }

  /** Any of the frames may have been stored. Only a resend can find out. */
  private handleUnknownOutcome(error: GantryError, topic?: string): void {
    for (const frame of this.frames) frame.mayBeStored = true;
    if (isTransient(error) || (error.retryable && error.code !== "OUTCOME_UNKNOWN")) {
      return this.retryLater(this.owner.connection.noteFailure(this.channel!, error), topic);
    }
    // The later frames may be of other topics.
    const hasOnlyDeletedTopics = error.code === "TOPIC_NOT_FOUND";
    const lost = this.frames.slice(0, hasOnlyDeletedTopics ? 1 : undefined);
    const sends = lost.flatMap((frame: Frame): readonly PendingSend[] => frame.sends);
    this.owner.failed(sends, withOutcome(error, true));
    if (hasOnlyDeletedTopics) this.frames.shift();
    this.wake();
  }

  /** Moves the frames from `index` on back to the unsent queue. They must be known not to be stored. */
  private requeue(index: number): void {
    const sends = this.frames.splice(index).flatMap((frame: Frame): readonly PendingSend[] => frame.sends);
    this.setUnsent(sends.concat(this.unsent.toArray()));
  }

  private setUnsent(sends: PendingSend[]): void {
    const pending = sends.filter(isPending);
    this.unsent.replace(pending);
    this.sortedCount = 0;
    this.unsentBytes = pending.reduce((sum: number, send: PendingSend): number => sum + send.end - send.start, 0);
  }

  private retryLater(error: GantryError, topic?: string): void {
    if (this.isEmpty) return;
    if (!this.lastError) this.failingSinceMs = performance.now();
    this.lastError = error;
    const isFinal = !isTransient(error) && !error.retryable;
    if (isFinal || this.owner.connection.shouldGiveUp(error, performance.now() - this.failingSinceMs, true)) {
      this.owner.failed(this.unsent.toArray(), withOutcome(error, false));
    }
    this.owner.refreshRoute(this.shard, topic);
    this.retryTimer = setTimeout((): void => {
      if (this.unreachable) return void this.probe();
      this.retryTimer = undefined;
      this.flush();
    }, this.backoff.nextDelayMs());
  }

  private dropStream(): void {
    this.stream?.cancel();
    this.stream = undefined;
  }
}
