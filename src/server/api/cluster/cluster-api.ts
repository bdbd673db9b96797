import { create } from "@bufbuild/protobuf";
import type { BrokerRecord, ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import {
  type Broker,
  BrokerSchema,
  type DescribeClusterResponse,
  DescribeClusterResponseSchema,
  type GetRouteRequest,
  NameServer,
  type Route,
  RouteSchema,
  type Shard,
  ShardSchema,
  WatchClusterResponseSchema,
} from "../../../../gen/gantry/v1/name_server_pb.js";
import type { ResponseStream } from "../../../cluster/routing/response-stream.js";
import { shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { encode } from "../../../common/rpc/codec.js";
import { abandonedRisks } from "./abandoned.js";
import { checkWhileOpen, type Principal } from "../access/access.js";
import { permissionOf } from "../access/authorize.js";
import { clusterSettings } from "./cluster-change-api.js";
import { clusterRisks } from "./cluster-risks.js";
import { clusterFindings } from "../diagnosis/cluster-findings.js";
import { viewCluster } from "./cluster-view.js";
import type { ApiContext } from "../context.js";
import { drainProgress } from "./drain-progress.js";

/** The operations of the NameServer service. */
export class ClusterApi {
  private readonly watchers: Set<() => void> = new Set();
  private unwatch: (() => void) | undefined;
  /** What every watcher is sent, encoded once for each change. */
  private latest: Buffer | undefined;

  constructor(private readonly context: ApiContext) {}

  async getRoute(principal: Principal, request: GetRouteRequest): Promise<{ route: Route }> {
    const { resolver } = this.context;
    const topic = request.create ? await resolver.topicForUse(principal, request.topic) : resolver.topic(request.topic);
    const shards = this.shards().filter(({ id }: Shard): boolean => shardsOf(topic).includes(id));
    const holders = new Set(shards.flatMap(({ replicas }: Shard): string[] => replicas));
    const brokers = this.brokers().filter(({ name }: Broker): boolean => holders.has(name));
    const { id: topicId, queueShards, keyQueues } = topic;
    const mixedBatches = this.context.directory.allowsFormat(2);
    return {
      route: create(RouteSchema, {
        topic: request.topic,
        topicId,
        queueShards,
        keyQueues,
        shards,
        brokers,
        mixedBatches,
      }),
    };
  }

  async describeCluster(principal: Principal): Promise<DescribeClusterResponse> {
    const { access, directory } = this.context;
    const view = await viewCluster(directory);
    const shards = this.shards();
    for (const shard of shards) shard.condition = view.conditionOf(directory.shard(shard.id)!);
    for (const { id, lagBytes } of shards) {
      for (const [follower, bytes] of Object.entries(view.leaderReport(directory.shard(id)!)?.lag ?? {})) {
        lagBytes[follower] = BigInt(Math.max(0, bytes));
      }
    }
    const brokers = this.brokers();
    for (const broker of brokers)
      if (view.brokers.get(broker.name)!.draining) broker.drain = drainProgress(broker.name, view);
    const visible = directory.topicNames().filter((topic: string) => access.allows(principal, "inspect", { topic }));
    const topics = visible.map((name: string) => directory.topic(name)!);
    const nameServers = [...directory.nameServers()];
    const risks = [...clusterRisks(view, topics, nameServers.length), ...abandonedRisks(this.context, principal, view)];
    return create(DescribeClusterResponseSchema, {
      brokers,
      shards,
      nameServers,
      risks,
      stale: view.isStale,
      findings: clusterFindings(view),
      settings: clusterSettings(directory),
      formatVersion: directory.formatVersion,
    });
  }

  /** Writes encoded WatchClusterResponses until the stream closes. A slow reader skips to the latest. */
  watchCluster(principal: Principal, responses: ResponseStream): void {
    checkWhileOpen(this.context.access, principal, permissionOf(NameServer.method.watchCluster, {}), responses);
    let sent: Buffer | undefined;
    const report = (): void => {
      if (responses.closed || !responses.hasRoom()) return;
      this.latest ??= encode(WatchClusterResponseSchema, { brokers: this.brokers(), shards: this.shards() });
      if (!sent?.equals(this.latest)) responses.write((sent = this.latest));
    };
    responses.onRoom(report);
    responses.onClose(this.addWatcher(report));
    report();
  }

  private addWatcher(report: () => void): () => void {
    this.watchers.add(report);
    this.unwatch ??= this.context.directory.watchCluster((): void => {
      this.latest = undefined;
      for (const watcher of [...this.watchers]) watcher();
    });
    return (): void => {
      this.watchers.delete(report);
      if (this.watchers.size > 0) return;
      this.unwatch?.();
      this.unwatch = this.latest = undefined;
    };
  }

  private shards(): Shard[] {
    const toShard = ({ id, leader, replicas, inSync, epoch, version, single }: ShardRecord): Shard =>
      create(ShardSchema, { id, leader, replicas, inSync, epoch, version, single });
    return this.context.directory.shards().map(toShard);
  }

  private brokers(): Broker[] {
    const toBroker = ({ name, address, live, zone, advertised, protocol }: BrokerRecord): Broker =>
      create(BrokerSchema, {
        name,
        address,
        live,
        zone,
        protocol,
        answering: name === this.context.broker && !advertised,
      });
    return this.context.directory.brokers().map(toBroker);
  }
}
