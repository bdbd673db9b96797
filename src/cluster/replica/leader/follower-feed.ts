import type { Confirm, FollowResponseSchema } from "../../../../gen/gantry/peer/v1/replication_pb.js";
import { Fifo } from "../../../common/util/fifo.js";
import { HEARTBEAT_TICKS, SILENCE_TICKS } from "../../../common/model/cluster-timing.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Link } from "../../../common/model/network.js";
import { PART_BYTES, PEER_MESSAGE_BYTES_MAX } from "../../../common/model/sizes.js";
import type { LogTransfer } from "../../../engine/log/transfer/log-transfer.js";
import { protocolViolation } from "../replica-state.js";
import type { Throttle } from "./throttle.js";

const FRAME_BYTES = 1024 * 1024;
/** Leaves room for the other fields. */
const WHOLE_FRAME_BYTES_MAX = PEER_MESSAGE_BYTES_MAX - 1024;
/** What may be sent and not confirmed. */
const WINDOW_BYTES = 8 * 1024 * 1024;
/** Past this many unconfirmed frames, small appends gather until they make a large one. */
const SMALL_FRAMES_MAX = 3;
const SMALL_FRAME_BYTES = 256 * 1024;
const SEED_WINDOW_CHUNKS = 8;

export interface FeedParts {
  readonly log: Pick<LogTransfer, "endPosition" | "snapshotPosition" | "readRaw" | "seed">;
  readonly link: Link<typeof FollowResponseSchema>;
  committed(): number;
  /** Undefined while the shard waits for this follower, or soon may. */
  throttle(): Throttle | undefined;
  /** The feed has closed its link. */
  failed(error: GantryError): void;
}

/** A leader's stream to one follower. Bytes go out before the leader has synced them, so that the two syncs overlap. */
export class FollowerFeed {
  /** What the follower has synced, of the log that it shares with this leader. */
  synced: number = 0;
  whole: boolean = false;
  hasConfirmed: boolean = false;
  leaving: boolean = false;
  /** How much of a seed it has been sent. */
  transferredBytes: number = 0;
  private readonly parts: FeedParts;
  private sent: number;
  /** The follower is whole once it has this much. */
  private readonly welcomeEnd: number;
  /** What the log grows by beyond this is not throttled, so that a learner gains on it however busy the shard is. */
  private freeFrom: number;
  private readonly frameEnds: Fifo<number> = new Fifo();
  private toldCommitted: number = 0;
  private state: "resting" | "reading" | "blocked" | "seeding" | "closed" = "resting";
  private seedChunksWritten: number = 0;
  private seedConfirmed: () => void = () => undefined;
  private quietTicks: number = 0;
  private silentTicks: number = 0;
  private stuckTicks: number = 0;

  constructor(parts: FeedParts, from: number) {
    this.parts = parts;
    this.sent = from;
    this.freeFrom = this.welcomeEnd = parts.log.endPosition;
  }

  /** It cannot lead, and damage here keeps it from catching up until there is a snapshot beyond that. */
  get awaitsSnapshot(): boolean {
    return this.state === "blocked" && this.hasConfirmed && !this.whole && this.sent < this.welcomeEnd;
  }

  /** It has not been heard from, or has confirmed nothing new, for too long. */
  get isUnresponsive(): boolean {
    return Math.max(this.silentTicks, this.stuckTicks) >= SILENCE_TICKS;
  }

  confirm({ synced, whole, seedChunks: snapshotChunks, leaving }: Confirm): void {
    this.leaving = leaving;
    this.silentTicks = 0;
    this.hasConfirmed = true;
    if (this.state === "seeding") {
      if (snapshotChunks > this.seedChunksWritten) this.stuckTicks = 0;
      this.seedChunksWritten = snapshotChunks;
      return this.seedConfirmed();
    }
    if (!(synced <= this.sent))
      throw protocolViolation(`it confirms position ${synced}, and was sent only ${this.sent}`);
    if (synced > this.synced) this.stuckTicks = 0;
    this.synced = Math.max(this.synced, synced);
    this.whole = whole;
    while ((this.frameEnds.at(0) ?? Infinity) <= synced) this.frameEnds.shift();
    this.pump();
  }

  /** Sends what the window allows. */
  pump(): void {
    const { log } = this.parts;
    const unsentBytes = log.endPosition - this.sent;
    if (this.state !== "resting" || unsentBytes === 0) return;
    if (this.frameEnds.size > 0 && this.sent - this.synced >= WINDOW_BYTES) return;
    if (this.frameEnds.size >= SMALL_FRAMES_MAX && unsentBytes < SMALL_FRAME_BYTES) return;
    const allowedBytes = this.allowedBytes();
    if (allowedBytes <= 0) return;
    this.state = "reading";
    this.run(this.sendFrame(Math.min(allowedBytes, FRAME_BYTES)));
  }

  startSnapshotTransfer(): void {
    this.state = "seeding";
    this.synced = 0;
    this.whole = false;
    this.run(this.sendSeed());
  }

  tellCommitted(): void {
    if (this.parts.committed() > this.toldCommitted) this.send(undefined);
  }

  tick(): void {
    this.silentTicks++;
    this.stuckTicks = this.state === "seeding" || this.synced < this.parts.log.endPosition ? this.stuckTicks + 1 : 0;
    if (++this.quietTicks >= HEARTBEAT_TICKS) this.send(undefined);
    this.passDamage();
    // It is not the follower's fault that nothing comes.
    if (this.allowedBytes() <= 0) this.stuckTicks = 0;
    else if (this.state === "seeding") this.seedConfirmed();
    else this.pump();
  }

  close(error?: GantryError): void {
    this.state = "closed";
    this.parts.link.close(error);
    this.seedConfirmed();
  }

  private run(work: Promise<void>): void {
    work.catch((caught: unknown): void => {
      if (this.state === "closed") return;
      const error = GantryError.from(caught);
      this.close(error);
      this.parts.failed(error);
    });
  }

  /** A seed from before the damage would only bring the follower back here, so it gets at most one such. */
  private passDamage(): void {
    if (this.state !== "blocked") return;
    if (this.parts.log.snapshotPosition > this.sent || (this.hasConfirmed && !this.awaitsSnapshot))
      this.startSnapshotTransfer();
  }

  private allowedBytes(): number {
    const throttle = this.parts.throttle();
    return throttle ? Math.max(0, throttle.availableBytes()) + this.parts.log.endPosition - this.freeFrom : Infinity;
  }

  private charge(bytes: number): void {
    const freeBytes = Math.min(bytes, this.parts.log.endPosition - this.freeFrom);
    this.freeFrom += freeBytes;
    this.parts.throttle()?.spend(bytes - freeBytes);
  }

  private async sendFrame(bytesMax: number): Promise<void> {
    const bytes = await this.parts.log.readRaw(this.sent, bytesMax);
    if (this.state !== "reading") return;
    if (bytes === "removed") return this.startSnapshotTransfer();
    if (bytes === "damaged") {
      this.state = "blocked";
      return this.passDamage();
    }
    let rest = bytes;
    for (; rest.length > WHOLE_FRAME_BYTES_MAX; rest = rest.subarray(PART_BYTES))
      this.send(rest.subarray(0, PART_BYTES), true);
    this.send(rest);
    this.charge(bytes.length);
    this.sent += bytes.length;
    this.frameEnds.push(this.sent);
    this.state = "resting";
    this.pump();
  }

  private send(bytes: Buffer | undefined, more: boolean = false): void {
    this.quietTicks = 0;
    this.toldCommitted = this.parts.committed();
    const value = { position: this.sent, committed: this.toldCommitted, more, ...(bytes && { bytes }) };
    this.parts.link.send({ step: { case: "bytes", value } });
  }

  private async sendSeed(): Promise<void> {
    const { log, link } = this.parts;
    let chunks = 0;
    for await (const bytes of log.seed()) {
      link.send({ step: { case: "seed", value: { bytes } } });
      chunks++;
      this.charge(bytes.length);
      this.transferredBytes += bytes.length;
      while (
        this.state === "seeding" &&
        (chunks - this.seedChunksWritten >= SEED_WINDOW_CHUNKS || this.allowedBytes() <= 0)
      ) {
        await new Promise<void>((resolve) => (this.seedConfirmed = resolve));
      }
      if (this.state !== "seeding") return;
    }
    link.send({ step: { case: "seed", value: { last: true } } });
  }
}
