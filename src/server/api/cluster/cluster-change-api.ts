import { create } from "@bufbuild/protobuf";
import {
  type ClusterSettings,
  ClusterSettingsSchema,
  type ConfigureClusterRequest,
  type DrainBrokerRequest,
  type ForceLeaderRequest,
  type ForceLeaderResponse,
  ForceLeaderResponseSchema,
  type RemoveBrokerRequest,
} from "../../../../gen/gantry/v1/name_server_pb.js";
import { GantryError } from "../../../common/model/errors.js";
import { checkName } from "../../../common/model/names.js";
import type { Principal } from "../access/access.js";
import { checkRange, invalidField } from "../checks.js";
import type { ApiContext, Directory } from "../context.js";

const TOPICS_NAMED_MAX = 100;
/** At a lower rate, copying a shard would never finish. */
const COPY_BYTES_PER_SECOND_MIN = 1024;

export function clusterSettings({ changes }: Directory): ClusterSettings {
  const { copyBytesPerSecond, replaceAfterMs, rebalanceAfterMs } = changes.settings;
  return create(ClusterSettingsSchema, {
    copyBytesPerSecond: BigInt(copyBytesPerSecond),
    replaceAfterMs: BigInt(replaceAfterMs),
    rebalanceAfterMs: BigInt(rebalanceAfterMs),
  });
}

/** The operations of the NameServer service that change the cluster. */
export class ClusterChangeApi {
  constructor(private readonly context: ApiContext) {}

  async drainBroker(_: Principal, { broker, undo }: DrainBrokerRequest): Promise<Record<string, never>> {
    const { directory, logger } = this.context;
    checkName("broker", broker);
    await (undo ? directory.changes.undrain(broker) : directory.changes.drain(broker));
    logger.info({ broker }, undo ? "Stopped draining a broker" : "Draining a broker");
    return {};
  }

  async removeBroker(_: Principal, { broker }: RemoveBrokerRequest): Promise<Record<string, never>> {
    const { directory, logger } = this.context;
    checkName("broker", broker);
    await directory.changes.remove(broker);
    logger.info({ broker }, "Removed a broker");
    return {};
  }

  async forceLeader(_: Principal, request: ForceLeaderRequest): Promise<ForceLeaderResponse> {
    const { directory, logger } = this.context;
    const { shard, broker, acceptLossAtEpoch } = request;
    if (shard === undefined) throw invalidField("shard", "it is missing", "See the shards with: gantry cluster status");
    if (broker !== "") checkName("broker", broker);
    const reports = await directory.reports();
    // Without reports, an empty replica could be chosen over one that has the data.
    if (
      reports.length === 0 &&
      directory.shards().some(({ replicas }) => replicas.some((name) => directory.broker(name)?.live))
    ) {
      throw new GantryError("UNAVAILABLE", "The name server has not said what the brokers hold.", {
        hint: "Try again shortly.",
        retryable: true,
      });
    }
    const { before, after, newestKeptAtMs } = await directory.changes.force(
      { shard, broker, reports, nowMs: this.context.clock.wallMs() },
      acceptLossAtEpoch,
    );
    if (acceptLossAtEpoch !== undefined)
      logger.warn({ shard, leader: after.leader, givenUp: before.inSync }, "A leader was forced; messages may be lost");
    const topics = directory.topicNames().filter((name: string) => directory.topic(name)!.queueShards.includes(shard));
    return create(ForceLeaderResponseSchema, {
      broker: after.leader,
      epoch: acceptLossAtEpoch === undefined ? before.epoch : after.epoch,
      lostCopies: before.inSync,
      newestKeptAtMs: BigInt(newestKeptAtMs),
      topics: topics.slice(0, TOPICS_NAMED_MAX),
      topicCount: topics.length,
    });
  }

  async configureCluster(_: Principal, { settings }: ConfigureClusterRequest): Promise<{ settings: ClusterSettings }> {
    const { directory, logger } = this.context;
    const { copyBytesPerSecond, replaceAfterMs, rebalanceAfterMs } = settings ?? {};
    checkRange("copy_bytes_per_second", copyBytesPerSecond || undefined, COPY_BYTES_PER_SECOND_MIN);
    checkRange("replace_after_ms", replaceAfterMs);
    checkRange("rebalance_after_ms", rebalanceAfterMs);
    const given = Object.entries({ copyBytesPerSecond, replaceAfterMs, rebalanceAfterMs }).flatMap(([name, value]) =>
      value === undefined ? [] : [[name, Number(value)] as const],
    );
    if (given.length > 0) {
      await directory.changes.configure(Object.fromEntries(given));
      logger.info(Object.fromEntries(given), "Changed the cluster's settings");
    }
    return { settings: clusterSettings(directory) };
  }
}
