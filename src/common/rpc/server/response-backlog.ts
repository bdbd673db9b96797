/**
 * The responses with messages that wait for consumers to read them, over all of a broker's streams. The broker makes no
 * more while `hasRoom` is false, so consumers that read are never cut off, however many there are.
 *
 * A stream that has stopped reading must not hold the others up, so its bytes soon stop counting against them. That
 * needs a bound too. When stalled streams hold too much, only streams that have read promptly get more, and the others
 * wait. A stream is ended only for their sake, and only if it has taken no byte for as long as a default lease lasts.
 */
import { atLimit } from "../../model/at-limit.js";
import type { GantryError } from "../../model/errors.js";
import { DEFAULTS } from "../../model/limits.js";
import type { Clock, Timer } from "../../util/clock.js";

const MIB = 1024 * 1024;

export interface BacklogLimits {
  /** Of streams that are being read. */
  readonly movingBytes: number;
  /** From here on, only prompt streams get more. */
  readonly crowdedBytes: number;
  readonly allBytes: number;
}

/** `allBytes` and one more response stay below what one connection may hold, at which the port would end a call. */
const LIMITS: BacklogLimits = { movingBytes: 32 * MIB, crowdedBytes: 96 * MIB, allBytes: 112 * MIB };
/** A stream is stalled when no response has left it for a whole tick. */
const TICK_MS = 100;
const GIVE_UP_TICKS = DEFAULTS.ackTimeoutMs / TICK_MS;
/** Once this much of the room is used, each stream gets one response at a time. */
const TIGHT_SHARE = 0.5;
/** A heartbeat or a withdrawal leaves at once even from a stream that nobody reads, so it proves nothing. */
const PROOF_BYTES = 512;

export interface BackloggedStream {
  /** The account has room again. */
  resume(): void;
  /** Ends the stream and drops what waits in it. */
  abort(error: GantryError): void;
}

/** One stream's part of the backlog. */
export interface BacklogAccount {
  readonly hasRoom: boolean;
  add(bytes: number): void;
  sent(bytes: number): void;
  /** A part of a large response has left. */
  progressed(): void;
  close(): void;
}

interface Entry {
  readonly stream: BackloggedStream;
  bytes: number;
  /** The tick in which a response last left, or the first of those that wait was written. */
  movedAt: number;
  /** The tick in which a part of a response last left. */
  progressedAt: number;
  /** Its last response left before it could stall. */
  isPrompt: boolean;
  isClosed: boolean;
}

export class ResponseBacklog {
  bytes: number = 0;
  stalledBytes: number = 0;
  /** How many streams have been ended. */
  aborted: number = 0;
  private readonly moving: Set<Entry> = new Set();
  /** Longest stalled first. */
  private readonly stalled: Set<Entry> = new Set();
  /** Streams with nothing to send that were refused room. */
  private readonly refused: Set<Entry> = new Set();
  private readonly listeners: (() => void)[] = [];
  private tick: number = 0;
  private timer: Timer | undefined;

  constructor(
    private readonly clock: Clock,
    readonly limits: BacklogLimits = LIMITS,
  ) {}

  get hasRoom(): boolean {
    return this.bytes - this.stalledBytes < this.limits.movingBytes && this.bytes < this.limits.allBytes;
  }

  /** `listener` runs each time that room comes back. */
  onRoom(listener: () => void): void {
    this.listeners.push(listener);
  }

  open(stream: BackloggedStream): BacklogAccount {
    const entry: Entry = { stream, bytes: 0, movedAt: 0, progressedAt: 0, isPrompt: false, isClosed: false };
    const hasRoom = (): boolean => this.admits(entry);
    return {
      get hasRoom(): boolean {
        return hasRoom();
      },
      add: (bytes: number): void => this.add(entry, bytes),
      sent: (bytes: number): void => this.remove(entry, bytes),
      progressed: (): void => void (entry.progressedAt = this.tick),
      close: (): void => {
        this.remove(entry, entry.bytes);
        this.refused.delete(entry);
        entry.isClosed = true;
      },
    };
  }

  private get isCrowded(): boolean {
    return this.bytes >= this.limits.crowdedBytes;
  }

  private admits(entry: Entry): boolean {
    if (entry.bytes > 0) return this.bytes < TIGHT_SHARE * this.limits.movingBytes;
    if (!this.isCrowded || entry.isPrompt) return true;
    if (!entry.isClosed) this.refused.add(entry);
    return false;
  }

  private add(entry: Entry, bytes: number): void {
    if (entry.isClosed) return;
    if (entry.bytes === 0) {
      entry.movedAt = this.tick;
      this.moving.add(entry);
    } else if (this.stalled.has(entry)) this.stalledBytes += bytes;
    entry.bytes += bytes;
    this.bytes += bytes;
    this.timer ??= this.clock.after(TICK_MS, (): void => this.onTick());
  }

  private remove(entry: Entry, bytes: number): void {
    if (entry.isClosed || bytes === 0) return;
    const hadRoom = this.hasRoom;
    const wasStalled = this.stalled.delete(entry);
    if (wasStalled) this.stalledBytes -= entry.bytes;
    if (wasStalled || bytes >= PROOF_BYTES) entry.isPrompt = !wasStalled;
    entry.bytes -= bytes;
    entry.movedAt = this.tick;
    this.bytes -= bytes;
    if (entry.bytes === 0) this.moving.delete(entry);
    else if (wasStalled) this.moving.add(entry);
    if (this.refused.size > 0 && !this.isCrowded) {
      const refused = [...this.refused];
      this.refused.clear();
      for (const { stream } of refused) stream.resume();
    }
    if (!hadRoom) this.announceRoom();
  }

  /** Time is counted in ticks, so that time in which this process was frozen does not count against a client. */
  private onTick(): void {
    const hadRoom = this.hasRoom;
    this.tick++;
    for (const entry of this.moving) {
      if (this.tick - entry.movedAt < 2) continue;
      this.moving.delete(entry);
      this.stalled.add(entry);
      this.stalledBytes += entry.bytes;
    }
    if (!hadRoom) this.announceRoom();
    for (const { movedAt, progressedAt, stream } of this.stalled) {
      const isInTheWay = this.isCrowded && (this.refused.size > 0 || this.bytes >= this.limits.allBytes);
      if (!isInTheWay || this.tick - movedAt < GIVE_UP_TICKS) break;
      if (this.tick - progressedAt < GIVE_UP_TICKS) continue;
      this.aborted++;
      const hint = "Read each stream as its responses come, or cancel it.";
      stream.abort(atLimit("bytes of responses that clients do not read", this.limits.crowdedBytes, hint, false));
    }
    this.timer = this.bytes > 0 ? this.clock.after(TICK_MS, (): void => this.onTick()) : undefined;
  }

  private announceRoom(): void {
    if (this.hasRoom) for (const listener of this.listeners) listener();
  }
}
