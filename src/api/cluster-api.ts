import { create } from "@bufbuild/protobuf";
import type { ShardRecord } from "../../gen/gantry/store/v1/metadata_pb.js";
import {
  type Broker,
  BrokerSchema,
  type GetRouteRequest,
  type Route,
  RouteSchema,
  type Shard,
  ShardSchema,
} from "../../gen/gantry/v1/name_server_pb.js";
import type { BrokerInfo } from "../nameserver/name-server.js";
import { shardsOf } from "../routing/shard-lookup.js";
import type { Principal } from "./access.js";
import type { ApiContext } from "./context.js";

/** The operations of the NameServer service. */
export class ClusterApi {
  private readonly context: ApiContext;

  constructor(context: ApiContext) {
    this.context = context;
  }

  async getRoute(principal: Principal, request: GetRouteRequest): Promise<{ route: Route }> {
    const { access, resolver } = this.context;
    access.check(principal, "inspect", { topic: request.topic });
    const topic = request.create ? await resolver.topicForUse(request.topic) : resolver.topic(request.topic);
    const shards = this.shards().filter(({ id }: Shard): boolean => shardsOf(topic).includes(id));
    const holders = new Set(shards.flatMap(({ replicas }: Shard): string[] => replicas));
    const brokers = this.brokers().filter(({ name }: Broker): boolean => holders.has(name));
    const { id: topicId, queueShards, keyQueues } = topic;
    return { route: create(RouteSchema, { topic: request.topic, topicId, queueShards, keyQueues, shards, brokers }) };
  }

  describe(principal: Principal): { brokers: Broker[]; shards: Shard[] } {
    this.context.access.check(principal, "inspect", {});
    return { brokers: this.brokers(), shards: this.shards() };
  }

  private shards(): Shard[] {
    const toShard = ({ id, leader, replicas, inSync, epoch }: ShardRecord): Shard =>
      create(ShardSchema, { id, leader, replicas, inSync, epoch });
    return this.context.directory.shards().map(toShard);
  }

  private brokers(): Broker[] {
    const toBroker = ({ name, address, live, advertised }: BrokerInfo): Broker =>
      create(BrokerSchema, { name, address, live, answering: name === this.context.broker && !advertised });
    return this.context.directory.brokers().map(toBroker);
  }
}
