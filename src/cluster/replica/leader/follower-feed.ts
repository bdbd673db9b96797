/**
 * A leader's stream to one follower. Bytes go out before the leader has synced them, so that the two syncs overlap. The
 * unconfirmed bytes are bounded, and a follower is never credited with more than it was sent.
 */
import type { Confirm, FollowResponseSchema, Keeping } from "../../../../gen/gantry/peer/v1/replication_pb.js";
import { Fifo } from "../../../common/util/fifo.js";
import { RangeSet } from "../../../common/util/range-set.js";
import { HEARTBEAT_TICKS, SILENCE_TICKS } from "../../../common/model/cluster/cluster-timing.js";
import { GantryError, invariant } from "../../../common/model/errors.js";
import type { Link } from "../../../common/model/cluster/network.js";
import { PART_BYTES, PEER_MESSAGE_BYTES_MAX } from "../../../common/model/cluster/sizes.js";
import type { ShardEngine } from "../../../engine/shard/shard-engine.js";
import { protocolViolation } from "../peer-checks.js";
import type { Throttle } from "./throttle.js";

const FRAME_BYTES = 1024 * 1024;
/** Leaves room for the other fields. */
const UNSPLIT_FRAME_BYTES_MAX = PEER_MESSAGE_BYTES_MAX - 1024;
/** What may be sent and not confirmed. */
const WINDOW_BYTES = 8 * 1024 * 1024;
/** Past this many unconfirmed frames, small appends gather until they make a large one. */
const SMALL_FRAMES_MAX = 3;
const SMALL_FRAME_BYTES = 256 * 1024;
const SNAPSHOT_WINDOW_CHUNKS = 8;

export interface FeedParts {
  readonly engine: Pick<ShardEngine, "log" | "committed">;
  readonly link: Link<typeof FollowResponseSchema>;
  /** Undefined if the follower cannot keep its segments through a snapshot transfer. */
  readonly keeping?: Keeping | undefined;
  /** Undefined while the shard waits for this follower, or soon may. */
  throttle(): Throttle | undefined;
  /** The feed has closed its link. */
  failed(error: GantryError): void;
}

export class FollowerFeed {
  /** What the follower has synced, of the log that it shares with this leader. */
  synced: number = 0;
  isComplete: boolean = false;
  hasConfirmed: boolean = false;
  leaving: boolean = false;
  /** How much of a snapshot transfer the follower has been sent, or held already. */
  transferredBytes: number = 0;
  private sent: number;
  /** Below this, the follower has the same bytes as the leader by the time that a snapshot transfer reaches it. */
  private heldEnd: number;
  /** The follower is complete once it has this much. */
  private readonly welcomeEnd: number;
  /** Growth of the log past this position is not throttled, so that a learner catches up however busy the shard is. */
  private freeFrom: number;
  private readonly frameEnds: Fifo<number> = new Fifo();
  private announcedCommit: number = 0;
  private state: "idle" | "reading" | "blocked" | "snapshot" | "closed" = "idle";
  private chunksConfirmed: number = 0;
  private resumeSnapshot: () => void = () => undefined;
  private ticksSinceSent: number = 0;
  private ticksSinceHeard: number = 0;
  private stuckTicks: number = 0;

  constructor(
    private readonly parts: FeedParts,
    from: number,
  ) {
    this.sent = this.heldEnd = from;
    this.freeFrom = this.welcomeEnd = parts.engine.log.endPosition;
    invariant(from <= this.welcomeEnd, "a feed started past the end of the log", { from, end: this.welcomeEnd });
  }

  /** The follower is incomplete, and damage in the leader's log blocks it until there is a snapshot past the damage. */
  get awaitsSnapshot(): boolean {
    return this.state === "blocked" && this.hasConfirmed && !this.isComplete && this.sent < this.welcomeEnd;
  }

  /** The follower has not been heard from, or has confirmed nothing new, for too long. */
  get isUnresponsive(): boolean {
    return Math.max(this.ticksSinceHeard, this.stuckTicks) >= SILENCE_TICKS;
  }

  confirm({ synced, whole, seedChunks: snapshotChunks, leaving }: Confirm): void {
    this.leaving = leaving;
    this.ticksSinceHeard = 0;
    this.hasConfirmed = true;
    if (this.state === "snapshot") {
      if (snapshotChunks > this.chunksConfirmed) this.stuckTicks = 0;
      this.chunksConfirmed = snapshotChunks;
      return this.resumeSnapshot();
    }
    if (!(synced <= this.sent))
      throw protocolViolation(`it confirms position ${synced}, and was sent only ${this.sent}`);
    if (synced > this.synced) this.stuckTicks = 0;
    this.synced = Math.max(this.synced, synced);
    this.isComplete = whole;
    while ((this.frameEnds.at(0) ?? Infinity) <= synced) this.frameEnds.shift();
    this.pump();
  }

  /** Sends what the window allows. */
  pump(): void {
    const { log } = this.parts.engine;
    const unsentBytes = log.endPosition - this.sent;
    if (this.state !== "idle" || unsentBytes === 0) return;
    if (this.frameEnds.size > 0 && this.sent - this.synced >= WINDOW_BYTES) return;
    if (this.frameEnds.size >= SMALL_FRAMES_MAX && unsentBytes < SMALL_FRAME_BYTES) return;
    const allowedBytes = this.allowedBytes();
    if (allowedBytes <= 0) return;
    this.state = "reading";
    this.run(this.sendFrame(Math.min(allowedBytes, FRAME_BYTES)));
  }

  startSnapshotTransfer(): void {
    this.state = "snapshot";
    this.synced = 0;
    this.isComplete = false;
    this.run(this.sendSnapshot());
  }

  /** Like `startSnapshotTransfer`, but first awaits a snapshot that reaches `position`. */
  startSnapshotTransferFrom(position: number): void {
    this.sent = position - 1;
    this.state = "blocked";
    this.passDamage();
  }

  announceCommit(): void {
    if (this.parts.engine.committed > this.announcedCommit) this.send(undefined);
  }

  tick(): void {
    this.ticksSinceHeard++;
    this.stuckTicks =
      this.state === "snapshot" || this.synced < this.parts.engine.log.endPosition ? this.stuckTicks + 1 : 0;
    if (++this.ticksSinceSent >= HEARTBEAT_TICKS) this.send(undefined);
    this.passDamage();
    // A follower that is only held back by the throttle is not stuck.
    if (this.allowedBytes() <= 0) this.stuckTicks = 0;
    else if (this.state === "snapshot") this.resumeSnapshot();
    else this.pump();
  }

  close(error?: GantryError): void {
    this.state = "closed";
    this.parts.link.close(error);
    this.resumeSnapshot();
  }

  private run(work: Promise<void>): void {
    work.catch((caught: unknown): void => {
      if (this.state === "closed") return;
      const error = GantryError.from(caught);
      this.close(error);
      this.parts.failed(error);
    });
  }

  /** A snapshot from before the damage only makes the follower incomplete, so at most one such is sent. */
  private passDamage(): void {
    if (this.state !== "blocked") return;
    if (this.parts.engine.log.snapshotPosition > this.sent || (this.hasConfirmed && !this.awaitsSnapshot))
      this.startSnapshotTransfer();
  }

  private allowedBytes(): number {
    const throttle = this.parts.throttle();
    return throttle
      ? Math.max(0, throttle.availableBytes()) + this.parts.engine.log.endPosition - this.freeFrom
      : Infinity;
  }

  private charge(bytes: number): void {
    const freeBytes = Math.min(bytes, this.parts.engine.log.endPosition - this.freeFrom);
    this.freeFrom += freeBytes;
    this.parts.throttle()?.spend(bytes - freeBytes);
  }

  private async sendFrame(bytesMax: number): Promise<void> {
    const bytes = await this.parts.engine.log.readRaw(this.sent, bytesMax);
    if (this.state !== "reading") return;
    if (bytes === "removed") return this.startSnapshotTransfer();
    if (bytes === "damaged") {
      this.state = "blocked";
      return this.passDamage();
    }
    let rest = bytes;
    for (; rest.length > UNSPLIT_FRAME_BYTES_MAX; rest = rest.subarray(PART_BYTES))
      this.send(rest.subarray(0, PART_BYTES), true);
    this.send(rest);
    this.charge(bytes.length);
    this.sent += bytes.length;
    this.heldEnd = this.sent;
    this.frameEnds.push(this.sent);
    this.state = "idle";
    this.pump();
  }

  private send(bytes: Buffer | undefined, more: boolean = false): void {
    this.ticksSinceSent = 0;
    this.announcedCommit = this.parts.engine.committed;
    const value = { position: this.sent, committed: this.announcedCommit, more, ...(bytes && { bytes }) };
    this.parts.link.send({ step: { case: "bytes", value } });
  }

  private async sendSnapshot(): Promise<void> {
    const { engine, link, keeping } = this.parts;
    const held = new RangeSet();
    if (keeping) held.add(0, this.heldEnd);
    held.removePairs(keeping?.damaged ?? []);
    this.transferredBytes = held.size;
    let chunks = 0;
    for await (const bytes of engine.log.snapshotTransfer(held)) {
      link.send({ step: { case: "seed", value: { bytes } } });
      chunks++;
      this.charge(bytes.length);
      this.transferredBytes += bytes.length;
      while (
        this.state === "snapshot" &&
        (chunks - this.chunksConfirmed >= SNAPSHOT_WINDOW_CHUNKS || this.allowedBytes() <= 0)
      ) {
        await new Promise<void>((resolve) => (this.resumeSnapshot = resolve));
      }
      if (this.state !== "snapshot") return;
    }
    link.send({ step: { case: "seed", value: { last: true } } });
  }
}
