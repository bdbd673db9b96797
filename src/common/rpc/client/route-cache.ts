/** The latest routes that any server gave. They stay in use while none answers. */
import type { Broker, Route, Shard } from "../../../../gen/gantry/v1/name_server_pb.js";
import { GantryError, quote } from "../../model/errors.js";

/** A name server's answer, and the address that was dialled to get it. */
export interface NameServerAnswer<Value> {
  readonly value: Value;
  readonly dialled: string;
}

/** Some or all of a cluster. */
export interface ClusterRoutes {
  readonly brokers: readonly Broker[];
  readonly shards: readonly Shard[];
}

export interface RouteSource {
  getRoute(topic: string, create: boolean): Promise<NameServerAnswer<Route>>;
  describeCluster(): Promise<NameServerAnswer<ClusterRoutes>>;
  /** The record of a shard or a broker has changed. */
  changed(): void;
}

/** Where a topic's queues are. Who leads each shard changes apart from this: ask `RouteCache.leaderOf`. */
export interface TopicRoute {
  readonly topicId: string;
  readonly queueShards: readonly number[];
  readonly keyQueues: number;
  /** Each shard that holds a queue, once. */
  readonly shards: readonly number[];
  /** One batch may have messages of several topics. */
  readonly mixedBatches: boolean;
}

export interface KnownBroker {
  readonly name: string;
  /** What to dial. */
  readonly address: string;
  /** What the cluster calls it. It differs if the broker has answered by another name, or through a port mapping. */
  readonly listedAddress: string;
  readonly live: boolean;
}

const TOPICS_MAX = 10_000;

export class RouteCache {
  private readonly topics: Map<string, TopicRoute> = new Map();
  private readonly shards: Map<number, Shard> = new Map();
  private readonly brokers: Map<string, KnownBroker> = new Map();
  private readonly fetches: Map<string, Promise<TopicRoute>> = new Map();
  /** Shards whose next record is taken whatever its version. */
  private readonly acceptsAnyVersion: Set<number> = new Set();

  constructor(private readonly source: RouteSource) {}

  get brokerCount(): number {
    return this.brokers.size;
  }

  cached(topic: string): TopicRoute | undefined {
    return this.topics.get(topic);
  }

  /** Asks the name server. Callers that ask at the same time share one call. */
  fetch(topic: string, create: boolean): Promise<TopicRoute> {
    const key = `${create} ${topic}`;
    let fetching = this.fetches.get(key);
    if (!fetching) {
      fetching = this.fetchNow(topic, create).finally((): boolean => this.fetches.delete(key));
      this.fetches.set(key, fetching);
    }
    return fetching;
  }

  /** Asks the name server for every shard of the cluster. */
  async fetchShards(): Promise<number[]> {
    const { value, dialled } = await this.source.describeCluster();
    this.learnAll(value, dialled);
    return value.shards.map((shard: Shard): number => shard.id);
  }

  /** Takes a view of the whole cluster, and forgets the brokers that it lacks and no known shard is on. */
  learnAll(view: ClusterRoutes, dialled: string): void {
    this.learn(view, dialled);
    const kept = new Set([
      ...view.brokers.map(({ name }: Broker): string => name),
      ...[...this.shards.values()].flatMap(({ replicas }: Shard): string[] => replicas),
    ]);
    for (const name of this.brokers.keys()) if (!kept.has(name)) this.brokers.delete(name);
  }

  /**
   * A recreated cluster restarts its route versions at 1. So when the cached leader is unreachable, accept a lower
   * version.
   */
  markUnreachable(address: string): void {
    for (const id of this.shards.keys()) if (this.leaderOf(id) === address) this.acceptsAnyVersion.add(id);
  }

  /** The address of a shard's leader, if it is known to have one. */
  leaderOf(shard: number): string | undefined {
    return this.brokers.get(this.shards.get(shard)?.leader ?? "")?.address;
  }

  /** The live brokers that have an in-sync replica of a shard, including its leader. */
  replicasOf(shard: number): KnownBroker[] {
    const names = this.shards.get(shard)?.inSync ?? [];
    return names.flatMap((name: string) => this.brokers.get(name) ?? []).filter(({ live }: KnownBroker) => live);
  }

  /** Whether another broker could take over a shard that is led from `address`. */
  mayFailOver(address: string): boolean {
    return [...this.shards.values()].some(
      ({ id, inSync }: Shard) => inSync.length > 1 && this.leaderOf(id) === address,
    );
  }

  noLeader(shard: number): GantryError {
    const replicas = this.shards.get(shard)?.replicas ?? [];
    const holders = replicas.length > 0 ? `; it is held by ${replicas.map(quote).join(", ")}` : "";
    return new GantryError("UNAVAILABLE", `Shard ${shard} has no leader${holders}.`, {
      hint: "See which brokers are down with: gantry cluster status",
      retryable: true,
    });
  }

  shardIds(): number[] {
    return [...this.shards.keys()];
  }

  brokerAddresses(): string[] {
    return [...this.brokers.values()].map(({ address }: KnownBroker): string => address);
  }

  brokerAt(address: string): KnownBroker | undefined {
    return [...this.brokers.values()].find((broker: KnownBroker): boolean => broker.address === address);
  }

  private async fetchNow(topic: string, create: boolean): Promise<TopicRoute> {
    const { value, dialled } = await this.source.getRoute(topic, create);
    const { topicId, queueShards, keyQueues, mixedBatches } = value;
    const route = { topicId, queueShards, keyQueues, mixedBatches, shards: [...new Set(queueShards)] };
    this.topics.delete(topic);
    this.topics.set(topic, route);
    if (this.topics.size > TOPICS_MAX) this.topics.delete(this.topics.keys().next().value!);
    this.learn(value, dialled);
    return route;
  }

  private learn({ shards, brokers }: ClusterRoutes, dialled: string): void {
    let changed = false;
    // A broker that has lost touch with the name server still answers, with what it last heard.
    const isOld = ({ id, version }: Shard): boolean =>
      !this.acceptsAnyVersion.has(id) && version < (this.shards.get(id)?.version ?? 0);
    const isBehind = shards.some(isOld);
    for (const shard of shards) {
      if (isOld(shard)) continue;
      const known = this.shards.get(shard.id);
      changed ||= known?.version !== shard.version || known.leader !== shard.leader;
      this.shards.set(shard.id, shard);
      this.acceptsAnyVersion.delete(shard.id);
    }
    for (const { name, address: listedAddress, live, answering } of brokers) {
      const known = this.brokers.get(name);
      if (known && isBehind && !answering) continue;
      const address = answering ? dialled : known?.listedAddress === listedAddress ? known.address : listedAddress;
      changed ||= known?.address !== address || known.live !== live;
      this.brokers.set(name, { name, address, listedAddress, live });
    }
    if (changed) this.source.changed();
  }
}
