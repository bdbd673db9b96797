import { create } from "@bufbuild/protobuf";
import type { CopyReport } from "../../gen/gantry/peer/v1/registry_pb.js";
import type { BrokerRecord, ShardRecord } from "../../gen/gantry/store/v1/metadata_pb.js";
import {
  type Broker,
  BrokerSchema,
  type GetRouteRequest,
  type Route,
  RouteSchema,
  type Shard,
  ShardSchema,
  WatchClusterResponseSchema,
} from "../../gen/gantry/v1/name_server_pb.js";
import type { Outlet } from "../routing/outlet.js";
import { shardsOf } from "../routing/shard-lookup.js";
import { encode } from "../rpc/codec.js";
import { ANY_TOPIC, checkWhileOpen, type Principal } from "./access.js";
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
    const topic = request.create ? await resolver.topicForUse(principal, request.topic) : resolver.topic(request.topic);
    const shards = this.shards().filter(({ id }: Shard): boolean => shardsOf(topic).includes(id));
    const holders = new Set(shards.flatMap(({ replicas }: Shard): string[] => replicas));
    const brokers = this.brokers().filter(({ name }: Broker): boolean => holders.has(name));
    const { id: topicId, queueShards, keyQueues } = topic;
    return { route: create(RouteSchema, { topic: request.topic, topicId, queueShards, keyQueues, shards, brokers }) };
  }

  async describe(principal: Principal): Promise<{ brokers: Broker[]; shards: Shard[] }> {
    const { access, directory } = this.context;
    access.check(principal, "inspect", ANY_TOPIC);
    const reports = await directory.reports();
    const shards = this.shards();
    for (const { id, leader, epoch, lagBytes } of shards) {
      const isCurrent = (report: CopyReport): boolean =>
        report.shard === id && report.broker === leader && report.epoch === epoch;
      for (const [follower, bytes] of Object.entries(reports.find(isCurrent)?.lag ?? {})) {
        lagBytes[follower] = BigInt(Math.max(0, bytes));
      }
    }
    return { brokers: this.brokers(), shards };
  }

  /** Writes encoded WatchClusterResponses until the outlet closes. A slow reader skips to the latest. */
  watch(principal: Principal, outlet: Outlet): void {
    const { access, directory } = this.context;
    checkWhileOpen(access, principal, { right: "inspect", resource: ANY_TOPIC }, outlet);
    let sent: Buffer | undefined;
    const report = (): void => {
      if (!outlet.hasRoom()) return;
      const response = encode(WatchClusterResponseSchema, { brokers: this.brokers(), shards: this.shards() });
      if (!sent?.equals(response)) outlet.write((sent = response));
    };
    outlet.onRoom(report);
    outlet.onClose(directory.watchCluster(report));
    report();
  }

  private shards(): Shard[] {
    const toShard = ({ id, leader, replicas, inSync, epoch, version, single }: ShardRecord): Shard =>
      create(ShardSchema, { id, leader, replicas, inSync, epoch, version, single });
    return this.context.directory.shards().map(toShard);
  }

  private brokers(): Broker[] {
    const toBroker = ({ name, address, live, zone, advertised }: BrokerRecord): Broker =>
      create(BrokerSchema, { name, address, live, zone, answering: name === this.context.broker && !advertised });
    return this.context.directory.brokers().map(toBroker);
  }
}
