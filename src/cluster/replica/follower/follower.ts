import {
  type FollowRequestSchema,
  type FollowResponse,
  type LogBytes,
  Replication,
  type SeedChunk,
  type Welcome,
} from "../../../../gen/gantry/peer/v1/replication_pb.js";
import type { Clock, Timer } from "../../../common/util/clock.js";
import { HEARTBEAT_TICKS, SILENCE_TICKS, startTicking } from "../../../common/model/cluster-timing.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Link, Network } from "../../../common/model/network.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import type { LogTransfer, SnapshotTarget } from "../../../engine/log/transfer/log-transfer.js";
import { protocolViolation, type ReplicaName, describeReplica } from "../replica-state.js";

const JOINED_BYTES_MAX = 1024 * 1024 * 1024;

/** What the owner of the log has to do before it follows again. */
export type FollowEnd =
  | { readonly next: "dial"; readonly error: GantryError | undefined }
  | { readonly next: "cut"; readonly position: number }
  | { readonly next: "set aside"; readonly epoch: number; readonly end: number }
  | { readonly next: "install"; readonly seed: SnapshotTarget };

export interface FollowerOptions {
  readonly log: LogTransfer;
  readonly name: ReplicaName;
  readonly address: string;
  /** The highest epoch that this broker knows the shard to have had. */
  readonly epoch: number;
  readonly committed: number;
  readonly wantsSeed: boolean;
  readonly network: Network;
  readonly clock: Clock;
  /** This log is a prefix of the leader's, and bytes are about to follow. */
  welcomed(): void;
  /** Appends the leader's bytes, and applies their records. */
  ingest(bytes: Buffer): void;
  commit(position: number): void;
  isComplete(): boolean;
  isLeaving(): boolean;
  /** The log now holds all that was ever committed. */
  caughtUp(): void;
  openTransfer(): Promise<SnapshotTarget>;
}

/** Follows one leader over one connection. It confirms only what is synced, and nothing once it has ended. */
export class Follower {
  readonly ended: Promise<FollowEnd>;
  /** The leader has said that this log is a prefix of its own. */
  welcome: Welcome | undefined;
  over: boolean = false;
  /** The leader replaces this log with a seed. */
  expectsSnapshot: boolean = false;
  private readonly options: FollowerOptions;
  private readonly link: Link<typeof FollowRequestSchema>;
  private readonly ticker: Timer;
  private resolve!: (end: FollowEnd | Promise<FollowEnd>) => void;
  /** Of an append that is too large for one message. */
  private readonly parts: Uint8Array[] = [];
  private leaderCommitted: number = 0;
  private seed: Promise<SnapshotTarget> | undefined;
  private snapshotChunks: number = 0;
  private quietTicks: number = 0;
  private silentTicks: number = 0;

  constructor(options: FollowerOptions) {
    const { network, address, name, log, epoch, committed, wantsSeed, clock } = options;
    this.options = options;
    this.ended = new Promise((resolve) => (this.resolve = resolve));
    this.link = network.dial(address, Replication.method.follow, {
      message: (response: FollowResponse): void => this.receive(response),
      closed: (error: GantryError): void => this.stop(error),
    });
    this.link.send({
      step: { case: "hello", value: { copy: describeReplica(name, log, committed), epoch, wantsSeed } },
    });
    this.ticker = startTicking(clock, () => this.tick());
  }

  /** The log has synced more. */
  synced(): void {
    if (this.over || !this.welcome) return;
    const { log } = this.options;
    this.confirm();
    if (this.expectsSnapshot) return;
    this.options.commit(Math.min(this.leaderCommitted, log.syncedPosition));
    if (log.syncedPosition >= this.welcome.end) this.options.caughtUp();
  }

  stop(error?: GantryError): void {
    if (this.over) return;
    const abandoned = this.seed?.then((seed) => seed.abandon()).catch(() => undefined);
    this.end(Promise.resolve(abandoned).then((): FollowEnd => ({ next: "dial", error })));
  }

  private end(end: FollowEnd | Promise<FollowEnd>): void {
    this.over = true;
    this.ticker.cancel();
    this.link.close();
    this.resolve(end);
  }

  private receive({ step }: FollowResponse): void {
    this.silentTicks = 0;
    if (step.case === "welcome") this.welcomed(step.value);
    else if (!this.welcome) throw protocolViolation("it did not begin with a welcome");
    else if (step.case === "bytes") this.append(step.value);
    else if (step.case === "seed") this.plant(step.value);
  }

  private welcomed(welcome: Welcome): void {
    const { log, epoch, committed } = this.options;
    if (welcome.epoch < Math.max(epoch, log.lastEpoch)) throw protocolViolation(`its epoch ${welcome.epoch} is over`);
    if (welcome.superseded) return this.end({ next: "set aside", epoch: log.lastEpoch, end: log.endPosition });
    this.expectsSnapshot = welcome.seeds;
    if (!this.expectsSnapshot && welcome.sharedEnd < committed)
      throw protocolViolation("it lacks records that are committed");
    if (!this.expectsSnapshot && welcome.sharedEnd < log.endPosition)
      return this.end({ next: "cut", position: welcome.sharedEnd });
    this.welcome = welcome;
    if (!this.expectsSnapshot) this.options.welcomed();
    this.synced();
  }

  private append({ position, bytes: part, committed, more }: LogBytes): void {
    const { log } = this.options;
    if (this.expectsSnapshot) return;
    if (position !== log.endPosition)
      throw protocolViolation(`it sent position ${position} to a log that ends at ${log.endPosition}`);
    if (more) return this.holdPart(part);
    const bytes = this.parts.length === 0 ? part : Buffer.concat([...this.parts.splice(0), part]);
    if (bytes.length > 0) this.options.ingest(asBuffer(bytes));
    this.leaderCommitted = committed;
    this.options.commit(Math.min(committed, log.syncedPosition));
  }

  private holdPart(part: Uint8Array): void {
    const bytes = this.parts.reduce((sum: number, { length }: Uint8Array): number => sum + length, part.length);
    if (bytes > JOINED_BYTES_MAX) throw protocolViolation(`it sent an append of more than ${JOINED_BYTES_MAX} bytes`);
    this.parts.push(part);
  }

  private plant({ bytes, last }: SeedChunk): void {
    this.expectsSnapshot = true;
    const written = (this.seed ?? this.options.openTransfer()).then(
      async (seed: SnapshotTarget): Promise<SnapshotTarget> => {
        try {
          if (bytes.length > 0 && !this.over) await seed.write(asBuffer(bytes));
        } catch (caught) {
          this.stop(GantryError.from(caught));
        }
        this.snapshotChunks++;
        if (this.over) return seed;
        if (last) this.end({ next: "install", seed });
        else this.confirm();
        return seed;
      },
    );
    this.seed = written;
    written.catch((caught: unknown): void => this.stop(GantryError.from(caught)));
  }

  private confirm(): void {
    const { log } = this.options;
    this.quietTicks = 0;
    const value = this.expectsSnapshot
      ? { seedChunks: this.snapshotChunks }
      : {
          synced: log.syncedPosition,
          whole: this.options.isComplete(),
          leaving: this.options.isLeaving(),
          diskFull: log.spaceShortage !== undefined,
          ...(log.freeBytes < Infinity && { freeBytes: log.freeBytes }),
        };
    this.link.send({ step: { case: "confirm", value } });
  }

  private tick(): void {
    if (++this.silentTicks >= SILENCE_TICKS) {
      this.stop(
        new GantryError("UNAVAILABLE", `The leader at ${this.options.address} is silent.`, { retryable: true }),
      );
    } else if (this.welcome && ++this.quietTicks >= HEARTBEAT_TICKS) this.confirm();
  }
}
