import type { Broker, DescribeClusterResponse, Route, Shard } from "../../gen/gantry/v1/name_server_pb.js";
import { GantryError, quote } from "../model/errors.js";

/** A name server's answer, and the address that was dialled to get it. */
export interface Answer<Value> {
  readonly value: Value;
  readonly dialled: string;
}

export interface RouteSource {
  getRoute(topic: string, create: boolean): Promise<Answer<Route>>;
  describeCluster(): Promise<Answer<DescribeClusterResponse>>;
}

/** Where a topic's queues are. Who leads each shard changes apart from this: ask `RouteCache.leaderOf`. */
export interface TopicRoute {
  readonly topicId: string;
  readonly queueShards: readonly number[];
  readonly keyQueues: number;
  /** Each shard that holds a queue, once. */
  readonly shards: readonly number[];
}

const TOPICS_MAX = 10_000;

/** The latest routes that a name server gave. They stay in use while none answers. */
export class RouteCache {
  private readonly source: RouteSource;
  private readonly topics: Map<string, TopicRoute> = new Map();
  private readonly shards: Map<number, Shard> = new Map();
  private readonly addresses: Map<string, string> = new Map();
  private readonly fetches: Map<string, Promise<TopicRoute>> = new Map();

  constructor(source: RouteSource) {
    this.source = source;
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
    this.addresses.clear();
    this.learn(value.shards, value.brokers, dialled);
    return value.shards.map((shard: Shard): number => shard.id);
  }

  /** The address of a shard's leader, if it is known to have one. */
  leaderOf(shard: number): string | undefined {
    return this.addresses.get(this.shards.get(shard)?.leader ?? "");
  }

  noLeader(shard: number): GantryError {
    const replicas = this.shards.get(shard)?.replicas ?? [];
    const holders = replicas.length > 0 ? `; it is held by ${replicas.map(quote).join(", ")}` : "";
    return new GantryError("UNAVAILABLE", `Shard ${shard} has no leader${holders}.`, {
      hint: "See which brokers are down with: gantry cluster status",
      retryable: true,
    });
  }

  brokerAddresses(): string[] {
    return [...this.addresses.values()];
  }

  brokerAt(address: string): string | undefined {
    for (const [name, known] of this.addresses) if (known === address) return name;
    return undefined;
  }

  private async fetchNow(topic: string, create: boolean): Promise<TopicRoute> {
    const { value, dialled } = await this.source.getRoute(topic, create);
    this.learn(value.shards, value.brokers, dialled);
    const { topicId, queueShards, keyQueues } = value;
    const route = { topicId, queueShards, keyQueues, shards: [...new Set(queueShards)] };
    this.topics.delete(topic);
    this.topics.set(topic, route);
    if (this.topics.size > TOPICS_MAX) this.topics.delete(this.topics.keys().next().value!);
    return route;
  }

  private learn(shards: readonly Shard[], brokers: readonly Broker[], dialled: string): void {
    for (const shard of shards) this.shards.set(shard.id, shard);
    for (const broker of brokers) this.addresses.set(broker.name, broker.answering ? dialled : broker.address);
  }
}
