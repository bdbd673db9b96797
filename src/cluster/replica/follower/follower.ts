/**
 * The follower's side of one connection to the leader that the shard's record names.
 *
 * What it keeps true:
 * - It appends only once the leader has said that this log is a prefix of its own.
 * - It confirms only what is synced, and nothing after it has ended.
 * - It never asks for a truncation below the commit point.
 * - It never trades a prefix of the leader's log for a shorter one, since the leader's copy of the rest may be damaged.
 */
import {
  type FollowRequestSchema,
  type FollowResponse,
  type LogBytes,
  Replication,
  type SeedChunk,
  type Welcome,
} from "../../../../gen/gantry/peer/v1/replication_pb.js";
import type { Timer } from "../../../common/util/clock.js";
import { byStart, type Range } from "../../../common/util/ranges.js";
import { HEARTBEAT_TICKS, SILENCE_TICKS, startTicking } from "../../../common/model/cluster/cluster-timing.js";
import { GantryError, invariant } from "../../../common/model/errors.js";
import type { Link } from "../../../common/model/cluster/network.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { diskFull } from "../../../engine/log/disk/storage-errors.js";
import type { SnapshotTarget } from "../../../engine/log/transfer/log-transfer.js";
import { openSnapshotTarget } from "../../../engine/log/transfer/snapshot-target.js";
import type { ShardEngine } from "../../../engine/shard/shard-engine.js";
import type { LogChange } from "../log-changes.js";
import { describeReplica, protocolViolation } from "../peer-checks.js";
import type { ReplicaContext } from "../replica-context.js";
import type { ReplicaMark } from "../replica-mark.js";

const JOINED_BYTES_MAX = 1024 * 1024 * 1024;
const LACKING_RANGES_MAX = 1024;

/** The starts and ends of disjoint ranges, in order. Past the limit, the last range takes in all the rest. */
function boundedPairs(ranges: readonly Range[]): number[] {
  const sorted = ranges.toSorted(byStart);
  const pairs = sorted.slice(0, LACKING_RANGES_MAX).flatMap(({ start, end }: Range): number[] => [start, end]);
  if (sorted.length > LACKING_RANGES_MAX) pairs[pairs.length - 1] = sorted.at(-1)!.end;
  return pairs;
}

/** What the replica has to do before it follows again. */
export type FollowEnd = LogChange | { readonly kind: "redial"; readonly error: GantryError | undefined };

export class Follower {
  readonly leader: string;
  readonly ended: Promise<FollowEnd>;
  /** The leader sends a snapshot, to replace this log. */
  expectsSnapshot: boolean = false;
  private readonly address: string;
  /** The highest epoch that this broker knew the shard to have had when it dialled. */
  private readonly knownEpoch: number;
  private readonly link: Link<typeof FollowRequestSchema>;
  private readonly ticker: Timer;
  private resolve!: (end: FollowEnd | Promise<FollowEnd>) => void;
  private welcome: Welcome | undefined;
  private hasEnded: boolean = false;
  private isMarking: boolean = false;
  /** The parts so far of an append that is too large for one message. */
  private readonly parts: Uint8Array[] = [];
  /** What the leader last said is committed. It may be ahead of what is synced here. */
  private announcedCommit: number = 0;
  private snapshot: Promise<SnapshotTarget> | undefined;
  private snapshotChunks: number = 0;
  private ticksSinceSent: number = 0;
  private ticksSinceHeard: number = 0;

  /** `missing` are deleted ranges that a snapshot transfer must bring again, as it does the damaged ones. */
  constructor(
    private readonly context: ReplicaContext,
    private readonly engine: ShardEngine,
    private readonly mark: ReplicaMark,
    readonly wantsSnapshot: boolean,
    missing: readonly Range[],
  ) {
    const { name, nameServer, network, clock } = context;
    const { leader, epoch } = nameServer.shard(name.shard)!;
    invariant(leader !== name.broker, "a replica followed itself", { shard: name.shard });
    this.leader = leader;
    this.knownEpoch = epoch;
    this.address = nameServer.broker(leader)!.address;
    this.ended = new Promise((resolve) => (this.resolve = resolve));
    this.link = network.dial(this.address, Replication.method.follow, {
      message: (response) => this.receive(response),
      closed: (error) => this.stop(error),
    });
    const copy = describeReplica(name, engine.log, engine.committed);
    const keeping = { damaged: boundedPairs([...engine.log.damage, ...missing]) };
    const hello = { copy, epoch, wantsSeed: wantsSnapshot, keeping };
    this.link.send({ step: { case: "hello", value: hello } });
    this.ticker = startTicking(clock, () => this.tick());
  }

  /** Undefined until the leader has accepted this follower. */
  get leaderEpoch(): number | undefined {
    return this.welcome?.epoch;
  }

  /** The shard has another leader or epoch by now, or the leader has another address. */
  get isOutdated(): boolean {
    const { name, nameServer } = this.context;
    const { leader, epoch } = nameServer.shard(name.shard)!;
    if (leader !== this.leader || nameServer.broker(leader)!.address !== this.address) return true;
    return epoch > (this.leaderEpoch ?? Infinity);
  }

  get isCurrent(): boolean {
    return !this.hasEnded && !this.isOutdated;
  }

  /** The log has synced more. */
  synced(): void {
    if (this.hasEnded || !this.welcome) return;
    this.confirm();
    if (this.expectsSnapshot) return;
    this.commit();
    if (this.engine.log.syncedPosition >= this.welcome.end) this.markComplete();
  }

  stop(error?: GantryError): void {
    if (this.hasEnded) return;
    const abandoned = this.snapshot?.then((snapshot) => snapshot.abandon()).catch(() => undefined);
    this.end(Promise.resolve(abandoned).then((): FollowEnd => ({ kind: "redial", error })));
  }

  private end(end: FollowEnd | Promise<FollowEnd>): void {
    this.hasEnded = true;
    this.ticker.cancel();
    this.link.close();
    this.resolve(end);
  }

  private receive({ step }: FollowResponse): void {
    if (this.hasEnded) return;
    this.ticksSinceHeard = 0;
    if (step.case === "welcome") this.welcomed(step.value);
    else if (!this.welcome) throw protocolViolation("it did not begin with a welcome");
    else if (step.case === "bytes") this.append(step.value);
    else if (step.case === "seed") this.receiveSnapshot(step.value);
  }

  private welcomed(welcome: Welcome): void {
    const { log, committed } = this.engine;
    if (welcome.epoch < Math.max(this.knownEpoch, log.lastEpoch))
      throw protocolViolation(`its epoch ${welcome.epoch} is over`);
    if (welcome.superseded) return this.end({ kind: "set-aside", epoch: log.lastEpoch, end: log.endPosition });
    this.expectsSnapshot = welcome.seeds;
    if (!this.expectsSnapshot && welcome.sharedEnd < committed)
      throw protocolViolation("it lacks records that are committed");
    if (!this.expectsSnapshot && welcome.sharedEnd < log.endPosition)
      return this.end({ kind: "truncate", position: welcome.sharedEnd });
    this.welcome = welcome;
    if (!this.expectsSnapshot) this.engine.follow();
    this.synced();
  }

  private append({ position, bytes: part, committed, more }: LogBytes): void {
    const { log } = this.engine;
    if (this.expectsSnapshot) return;
    if (position !== log.endPosition)
      throw protocolViolation(`it sent position ${position} to a log that ends at ${log.endPosition}`);
    if (more) return this.holdPart(part);
    const bytes = this.parts.length === 0 ? part : Buffer.concat([...this.parts.splice(0), part]);
    // The commit point moves even if the bytes are refused, since it may let a full replica remove segments.
    this.announcedCommit = committed;
    this.commit();
    if (bytes.length > 0) this.engine.appendFromLeader(asBuffer(bytes));
    if (log.endPosition < position + bytes.length) this.stop(diskFull(this.context.directory));
  }

  private commit(): void {
    this.engine.commit(Math.min(this.announcedCommit, this.engine.log.syncedPosition));
  }

  /** The log now holds all that was ever committed. The leader hears of it once the mark is on disk. */
  private markComplete(): void {
    if (this.mark.isComplete || this.isMarking) return;
    this.isMarking = true;
    this.mark.write(true).then(
      () => this.synced(),
      (caught: unknown) => this.stop(GantryError.from(caught)),
    );
  }

  private holdPart(part: Uint8Array): void {
    const bytes = this.parts.reduce((sum: number, { length }: Uint8Array): number => sum + length, part.length);
    if (bytes > JOINED_BYTES_MAX) throw protocolViolation(`it sent an append of more than ${JOINED_BYTES_MAX} bytes`);
    this.parts.push(part);
  }

  private receiveSnapshot({ bytes, last }: SeedChunk): void {
    const { disk, directory, name } = this.context;
    this.expectsSnapshot = true;
    const opened = this.snapshot ?? openSnapshotTarget({ disk, directory, shard: name.shard });
    const written = opened.then(async (snapshot): Promise<SnapshotTarget> => {
      try {
        if (bytes.length > 0 && !this.hasEnded) await snapshot.write(asBuffer(bytes));
      } catch (caught) {
        this.stop(GantryError.from(caught));
      }
      this.snapshotChunks++;
      if (this.hasEnded) return snapshot;
      if (last) this.end(this.changeFor(snapshot));
      else this.confirm();
      return snapshot;
    });
    this.snapshot = written;
    written.catch((caught: unknown): void => this.stop(GantryError.from(caught)));
  }

  private async changeFor(snapshot: SnapshotTarget): Promise<LogChange> {
    const { log, committed } = this.engine;
    const { seeds: replacesLog, sharedEnd, epoch: leaderEpoch } = this.welcome!;
    if (replacesLog) return { kind: "install", snapshot, sharedEnd: Math.max(sharedEnd, committed), leaderEpoch };
    if (snapshot.endPosition > log.endPosition)
      return { kind: "install", snapshot, sharedEnd: log.endPosition, leaderEpoch };
    await snapshot.abandon();
    return { kind: "mark-incomplete" };
  }

  private confirm(): void {
    const { log } = this.engine;
    invariant(!this.hasEnded, "a follower confirmed after it had ended");
    this.ticksSinceSent = 0;
    const value = this.expectsSnapshot
      ? { seedChunks: this.snapshotChunks }
      : {
          synced: log.syncedPosition,
          whole: this.mark.isComplete,
          leaving: this.context.isLeaving(),
          diskFull: log.spaceShortage !== undefined,
          ...(log.freeBytes < Infinity && { freeBytes: log.freeBytes }),
        };
    this.link.send({ step: { case: "confirm", value } });
  }

  private tick(): void {
    if (++this.ticksSinceHeard >= SILENCE_TICKS) {
      this.stop(new GantryError("UNAVAILABLE", `The leader at ${this.address} is silent.`, { retryable: true }));
    } else if (this.welcome && ++this.ticksSinceSent >= HEARTBEAT_TICKS) this.confirm();
  }
}
