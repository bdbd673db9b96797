import {
  type Broker,
  type ClusterSettings,
  type ForceLeaderResponse,
  NameServer,
  type Risk,
  type Shard,
  ShardCondition,
} from "../../../gen/gantry/v1/name_server_pb.js";
import { checkFields, named, uint32, uint64 } from "../../common/model/check.js";
import { formatVersionOf } from "../../common/model/cluster/format-version.js";
import type { Connection } from "../connection/connection.js";
import { mapping } from "./admin-mapping.js";
import { findingFromProto } from "./diagnosis-mapping.js";
import type * as sdk from "../types.js";

const { method } = NameServer;
const brokerName = named("broker");
const CONDITIONS = mapping({
  unknown: ShardCondition.UNKNOWN,
  ok: ShardCondition.OK,
  degraded: ShardCondition.DEGRADED,
  single: ShardCondition.SINGLE,
  unavailable: ShardCondition.UNAVAILABLE,
});

function settingsFromProto(settings: ClusterSettings | undefined): sdk.ClusterSettings {
  return {
    copyBytesPerSecond: Number(settings?.copyBytesPerSecond ?? 0),
    replaceAfterMs: Number(settings?.replaceAfterMs ?? 0),
    rebalanceAfterMs: Number(settings?.rebalanceAfterMs ?? 0),
  };
}

function forcedFromProto(shard: number, response: ForceLeaderResponse): sdk.ForcedLeader {
  const { broker, epoch, lostCopies, newestKeptAtMs, topics, topicCount } = response;
  const newestKeptAt = newestKeptAtMs > 0n ? new Date(Number(newestKeptAtMs)) : undefined;
  return { shard, broker, epoch, lostCopies, newestKeptAt, topics, topicCount };
}

/** The part of `client.admin` that is about brokers and shards. */
export class ClusterAdminClient implements sdk.ClusterAdmin {
  constructor(protected readonly connection: Connection) {}

  async describeCluster(options?: sdk.CallOptions): Promise<sdk.ClusterDescription> {
    const { brokers, shards, nameServers, risks, settings, formatVersion, stale, findings } =
      await this.connection.call(method.describeCluster, {}, options);
    return {
      formatVersion: formatVersionOf({ formatVersion }),
      nameServers: nameServers.map(({ address, active, protocol }) => ({ address, active, protocol })),
      brokers: brokers.map(({ name, address, live, zone, drain, protocol }: Broker) => ({
        name,
        address,
        live,
        protocol,
        zone: zone || undefined,
        drain: drain && {
          leaders: drain.leaders,
          copies: drain.copies,
          bytes: Number(drain.bytes),
          obstacle: drain.obstacle || undefined,
        },
      })),
      shards: shards.map(({ id, leader, replicas, inSync, epoch, version, single, lagBytes, condition }: Shard) => ({
        id,
        leader: leader || undefined,
        replicas,
        inSync,
        epoch,
        version,
        single,
        condition: CONDITIONS.fromProto(condition),
        lagBytes: Object.fromEntries(Object.entries(lagBytes).map(([name, bytes]) => [name, Number(bytes)])),
      })),
      stale,
      findings: findings.map(findingFromProto),
      risks: risks.map(({ kind, text, shards }: Risk) => ({ kind, text, shards })),
      settings: settingsFromProto(settings),
    };
  }

  async drainBroker(broker: string, options?: sdk.CallOptions): Promise<void> {
    brokerName(broker, "name");
    await this.connection.call(method.drainBroker, { broker }, options);
  }

  async undrainBroker(broker: string, options?: sdk.CallOptions): Promise<void> {
    brokerName(broker, "name");
    await this.connection.call(method.drainBroker, { broker, undo: true }, options);
  }

  async removeBroker(broker: string, options?: sdk.CallOptions): Promise<void> {
    brokerName(broker, "name");
    await this.connection.call(method.removeBroker, { broker }, options);
  }

  async previewForcedLeader(
    query: { shard: number; broker?: string },
    options?: sdk.CallOptions,
  ): Promise<sdk.ForcedLeader> {
    checkFields("the query", query, { shard: uint32, broker: brokerName }, ["shard"]);
    return forcedFromProto(query.shard, await this.connection.call(method.forceLeader, query, options));
  }

  async forceLeader(
    preview: Pick<sdk.ForcedLeader, "shard" | "broker" | "epoch">,
    options?: sdk.CallOptions,
  ): Promise<sdk.ForcedLeader> {
    const { shard, broker, epoch } = preview ?? {};
    checkFields("the preview", { shard, broker, epoch }, { shard: uint32, broker: brokerName, epoch: uint32 }, [
      "shard",
      "broker",
      "epoch",
    ]);
    const request = { shard, broker, acceptLossAtEpoch: epoch };
    return forcedFromProto(shard, await this.connection.call(method.forceLeader, request, options));
  }

  async configureCluster(given: Partial<sdk.ClusterSettings>, options?: sdk.CallOptions): Promise<sdk.ClusterSettings> {
    checkFields("the settings", given, {
      copyBytesPerSecond: uint64,
      replaceAfterMs: uint64,
      rebalanceAfterMs: uint64,
    });
    const settings = Object.fromEntries(
      Object.entries(given).flatMap(([name, value]) => (value === undefined ? [] : [[name, BigInt(value)]])),
    );
    return settingsFromProto((await this.connection.call(method.configureCluster, { settings }, options)).settings);
  }
}
