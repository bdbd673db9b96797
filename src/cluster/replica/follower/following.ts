import { GantryError } from "../../../common/model/errors.js";
import { type FollowEnd, Follower } from "./follower.js";
import type { ShardReplica } from "../../../engine/shard/shard-replica.js";
import { openSnapshotTarget } from "../../../engine/log/transfer/snapshot-target.js";
import type { ReplicaMark } from "../replica-mark.js";
import type { ReplicaContext } from "../replica-context.js";

/** One try at following the leader that a shard's record names. */
export class Following {
  readonly leader: string;
  readonly ended: Promise<FollowEnd>;
  private readonly context: ReplicaContext;
  private readonly mark: ReplicaMark;
  private readonly address: string;
  private readonly follower: Follower;
  private marking: boolean = false;

  constructor(context: ReplicaContext, copy: ShardReplica, mark: ReplicaMark, wantsSeed: boolean) {
    const { name, nameServer, network, clock, disk, directory } = context;
    const { leader, epoch } = nameServer.shard(name.shard)!;
    this.context = context;
    this.mark = mark;
    this.leader = leader;
    this.address = nameServer.broker(leader)!.address;
    let ingest: ((bytes: Buffer) => void) | undefined;
    this.follower = new Follower({
      ...{ log: copy.log, name, address: this.address, epoch, committed: copy.committed, wantsSeed, network, clock },
      welcomed: (): void => void (ingest = copy.follow()),
      ingest: (bytes: Buffer): void => ingest!(bytes),
      commit: (position: number): void => copy.commit(position),
      isComplete: (): boolean => mark.whole,
      isLeaving: (): boolean => context.isLeaving(),
      caughtUp: (): void => this.markWhole(),
      openTransfer: () => openSnapshotTarget({ disk, directory, shard: name.shard }),
    });
    this.ended = this.follower.ended;
  }

  get isWelcome(): boolean {
    return this.follower.welcome !== undefined;
  }

  get expectsSnapshot(): boolean {
    return this.follower.expectsSnapshot;
  }

  /** The shard has another leader or epoch by now, or the leader another address. */
  get isOutdated(): boolean {
    const { name, nameServer } = this.context;
    const { leader, epoch } = nameServer.shard(name.shard)!;
    if (leader !== this.leader || nameServer.broker(leader)!.address !== this.address) return true;
    return epoch > (this.follower.welcome?.epoch ?? Infinity);
  }

  get isCurrent(): boolean {
    return !this.follower.over && !this.isOutdated;
  }

  synced(): void {
    this.follower.synced();
  }

  stop(): void {
    this.follower.stop();
  }

  private markWhole(): void {
    if (this.mark.whole || this.marking) return;
    this.marking = true;
    this.mark.write(true).then(
      (): void => this.follower.synced(),
      (caught: unknown): void => this.follower.stop(GantryError.from(caught)),
    );
  }
}
