/**
 * Hosts the replicas that the name server gives to this broker, and hands peers' calls to them. A shard's directory has
 * one user at a time: a replica, or the clean-up of a former one.
 */
import type { CopyReport } from "../../../gen/gantry/peer/v1/registry_pb.js";
import type {
  CopyState,
  FollowRequest,
  FollowRequestSchema,
  FollowResponseSchema,
  RepairRequest,
  RepairRequestSchema,
  RepairResponseSchema,
} from "../../../gen/gantry/peer/v1/replication_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { ShardRecord } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { awaitAll } from "../../common/util/await-all.js";
import { GantryError, invariant, quote } from "../../common/model/errors.js";
import type { Link, LinkListener } from "../../common/model/cluster/network.js";
import type { SendBatch, ShardApi } from "../../common/model/shard-api.js";
import { FailureTotals } from "../../engine/state/groups/failure-memory.js";
import { DeliveryBudget } from "../../engine/shard/reader/delivery-budget.js";
import type { NameServer } from "../nameserver/name-server.js";
import { checkCluster } from "../replica/peer-checks.js";
import { answerRepair } from "../replica/repair/repair.js";
import { Throttle } from "../replica/leader/throttle.js";
import type { OtherShards } from "../../engine/shard/operations.js";
import type { HeldDefinitions, ShardEngine } from "../../engine/shard/shard-engine.js";
import { awaitDeparture } from "./departure.js";
import { FormerReplicas } from "./former-replicas.js";
import type { ReplicaContext } from "../replica/replica-context.js";
import { Replica } from "../replica/replica.js";

export interface BrokerOptions extends Omit<
  ReplicaContext,
  "name" | "directory" | "nameServer" | "changed" | "throttle" | "isLeaving" | "neighbours" | "budget" | "failureTotals"
> {
  readonly name: string;
  readonly clusterId: string;
  readonly directoryId: string;
  readonly nameServer: ReplicaContext["nameServer"] & Pick<NameServer, "shards" | "watchCluster">;
  shardDirectory(id: number): string;
  /** Whether this process is limited by its one thread. */
  readonly isCoreBusy?: (() => boolean) | undefined;
  /** Set in a worker, which is one of several processes that share the broker's shards. */
  readonly share?: { readonly workers: number; has(shard: number): boolean } | undefined;
}

export class Broker {
  readonly budget: DeliveryBudget;
  /** How its shards reach others. Set once the node can forward calls. */
  otherShards: Required<OtherShards> | undefined;
  private readonly failureTotals: FailureTotals = new FailureTotals();
  private readonly replicas: Map<number, Replica> = new Map();
  private readonly watchers: Set<() => void> = new Set();
  private readonly throttle: Throttle;
  private readonly former: FormerReplicas;
  private leaving: boolean = false;
  private removed: boolean = false;
  private unwatch: (() => void) | undefined;

  constructor(private readonly options: BrokerOptions) {
    this.budget = new DeliveryBudget(options.clock);
    this.throttle = new Throttle(options.clock, (): number =>
      Math.ceil(options.nameServer.changes.settings.copyBytesPerSecond / (options.share?.workers ?? 1)),
    );
    this.former = new FormerReplicas(options, (): void => this.review());
    this.adopt();
  }

  /** Recovers the shards that have no other replica, and returns what they hold. A failure is the caller's to report. */
  async openLoneShards(): Promise<HeldDefinitions> {
    const engines = await awaitAll(this.lone().map((replica: Replica) => replica.open()));
    const held = engines.map((engine) => engine.definitions());
    return { topics: held.flatMap(({ topics }) => topics), groups: held.flatMap(({ groups }) => groups) };
  }

  start(): void {
    invariant(!this.unwatch, "a broker was started twice");
    for (const replica of this.replicas.values()) replica.start();
    this.unwatch = this.options.nameServer.watchCluster((): void => this.review());
    this.review();
  }

  /** Before a stop: hands its shards over and leaves their in-sync sets, as far as that can be done in a few seconds. */
  async leave(): Promise<void> {
    const { name, nameServer, clock, logger } = this.options;
    this.leaving = true;
    for (const replica of this.replicas.values()) replica.changed();
    this.notifyWatchers();
    const shards = await awaitDeparture(name, nameServer, clock);
    if (shards.length > 0) logger.warn({ shards }, "Stopping before these shards were handed over");
  }

  /** Resolves when every shard with no other replica takes calls, or rejects with the first one's failure. */
  loneShardsServe(): Promise<void> {
    return new Promise((resolve, reject): void => {
      const check = (): void => {
        // A shard whose replica is not in sync gets no leader until an operator forces one, which needs a running server.
        const waiting = this.lone().filter(
          ({ isServing, record }) => !isServing && record.inSync.includes(this.options.name),
        );
        const failure = waiting.find(({ lastFailure }) => lastFailure)?.lastFailure;
        if (waiting.length > 0 && !failure) return;
        unwatch();
        if (failure) reject(failure);
        else resolve();
      };
      const unwatch = this.watch(check);
      check();
    });
  }

  /** Every shard that this broker should lead takes calls. */
  get serving(): boolean {
    return [...this.replicas.values()].every(
      ({ record, isServing }) => record.leader !== this.options.name || isServing,
    );
  }

  /** Every replica that this broker should hold is in its shard's in-sync set. */
  get inSync(): boolean {
    const { name, nameServer } = this.options;
    return nameServer.shards().every(({ replicas, inSync }) => !replicas.includes(name) || inSync.includes(name));
  }

  /** Calls `changed` when a shard starts or stops serving. Returns the function that ends the watch. */
  watch(changed: () => void): () => void {
    this.watchers.add(changed);
    return (): void => void this.watchers.delete(changed);
  }

  /** Undefined unless this broker should lead it. Throws UNAVAILABLE while it does not serve. */
  shard(id: number): ShardApi | undefined {
    const replica = this.replicas.get(id);
    return replica?.record.leader === this.options.name ? replica.api : undefined;
  }

  /** Undefined unless this broker follows the shard, in sync. */
  replicaReader(id: number, topic: TopicDefinition): Pick<ShardApi, "read"> | undefined {
    return this.replicas.get(id)?.reader(topic);
  }

  /** The replicas that are open, by shard. */
  engines(): Map<number, ShardEngine> {
    return new Map([...this.replicas].flatMap(([id, { engine }]) => (engine ? [[id, engine]] : [])));
  }

  reports(): CopyReport[] {
    const coreBusy = this.options.isCoreBusy?.() ?? false;
    return [...this.replicas.values()].map((replica: Replica): CopyReport => ({ ...replica.report(), coreBusy }));
  }

  acceptFollower(link: Link<typeof FollowResponseSchema>): LinkListener<typeof FollowRequestSchema> {
    let listener: LinkListener<typeof FollowRequestSchema> | undefined;
    return {
      message: (request: FollowRequest): void => {
        if (listener || request.step.case !== "hello") return listener?.message(request);
        const leader = this.replicaFor(request.step.value.copy)?.leader;
        if (!leader)
          throw new GantryError("NOT_LEADER", "This broker does not lead that shard now.", { retryable: true });
        this.checkDirectory(request.step.value.copy!);
        listener = leader.accept(link, request.step.value);
      },
      closed: (error: GantryError): void => listener?.closed(error),
    };
  }

  acceptRepair(link: Link<typeof RepairResponseSchema>): LinkListener<typeof RepairRequestSchema> {
    return {
      message: (request: RepairRequest): void => {
        const replica = this.replicaFor(request.copy);
        const engine = replica?.engine;
        if (!engine || engine.failure)
          throw new GantryError("UNAVAILABLE", "That shard is not open here.", { retryable: true });
        const { isComplete } = replica;
        answerRepair(
          engine.log,
          { committed: engine.committed, forcedAtEpoch: replica.record.forcedAtEpoch },
          request,
        ).then(
          (response): void => link.send(isComplete || response.bytes ? response : { damaged: true }),
          (caught: unknown): void => link.close(GantryError.from(caught)),
        );
      },
      closed: (): void => undefined,
    };
  }

  async close(): Promise<void> {
    this.unwatch?.();
    const closing = [...this.replicas.values()].map((replica: Replica): Promise<void> => replica.close());
    await awaitAll([...closing, this.former.close()]);
  }

  private notifyWatchers(): void {
    for (const watcher of [...this.watchers]) watcher();
  }

  private review(): void {
    const { name, nameServer, logger } = this.options;
    for (const [id, replica] of this.replicas) {
      invariant(!this.former.isBusy(id), "a shard's directory has two users", { shard: id });
      if (replica.record.replicas.includes(name)) {
        replica.changed();
        continue;
      }
      this.replicas.delete(id);
      this.former.release(id, replica.close());
    }
    for (const replica of this.adopt()) replica.start();
    for (const record of this.ownShards()) this.former.review(record);
    const removed = nameServer.broker(name)?.removed ?? false;
    if (removed && !this.removed)
      logger.warn(
        {},
        `This broker was removed from its cluster. Stop it, or take it back with: gantry cluster undrain ${name}`,
      );
    this.removed = removed;
  }

  /** The shards whose folders this process may touch. */
  private ownShards(): ShardRecord[] {
    const { nameServer, share } = this.options;
    return nameServer.shards().filter(({ id }: ShardRecord): boolean => share?.has(id) ?? true);
  }

  private lone(): Replica[] {
    return [...this.replicas.values()].filter(({ record }) => record.replicas.length === 1);
  }

  private replicaFor(peer: CopyState | undefined): Replica | undefined {
    return this.replicas.get(checkCluster(peer, this.options.clusterId).shard);
  }

  /** A broker may be replaced while it is cut off. Its confirmations must not count for its replacement. */
  private checkDirectory({ broker, directoryId }: CopyState): void {
    if (this.options.nameServer.broker(broker)?.directoryId === directoryId) return;
    throw new GantryError("UNAVAILABLE", `Broker ${quote(broker)} is not known to run on that data directory.`, {
      retryable: true,
    });
  }

  /** Makes a replica for each shard that has newly been given to this broker. */
  private adopt(): Replica[] {
    const { name: broker, clusterId, directoryId, shardDirectory } = this.options;
    const neighbours = (): ShardEngine[] => [...this.replicas.values()].flatMap(({ engine }) => engine ?? []);
    const shared = {
      budget: this.budget,
      failureTotals: this.failureTotals,
      throttle: this.throttle,
      changed: () => this.notifyWatchers(),
      isLeaving: () => this.leaving,
      findShard: (id: number) => this.otherShards?.findShard(id),
      sendTo: (id: number, batch: SendBatch) => {
        if (this.otherShards) return this.otherShards.sendTo(id, batch);
        throw new GantryError("UNAVAILABLE", "The broker is starting.", { retryable: true });
      },
    };
    return this.ownShards()
      .filter(({ id, replicas }) => replicas.includes(broker) && !this.replicas.has(id) && !this.former.isBusy(id))
      .map(({ id }): Replica => {
        const name = { clusterId, shard: id, broker, directoryId };
        const replica = new Replica({ ...this.options, ...shared, neighbours, name, directory: shardDirectory(id) });
        this.replicas.set(id, replica);
        return replica;
      });
  }
}
