import { create } from "@bufbuild/protobuf";
import {
  CopyReportSchema,
  Fitness,
  HeldGroupSchema,
  HeldTopicSchema,
} from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { Identity } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { ReplicaMark } from "../../../cluster/replica/replica-mark.js";
import { GantryError } from "../../../common/model/errors.js";
import { DEFAULTS } from "../../../common/model/limits.js";
import type { ShardInspection } from "../../../cluster/nameserver/recovery/broker-reports.js";
import { ShardEngine } from "../../../engine/shard/shard-engine.js";
import { listShardIds, shardDirectory } from "../../data/data-directory.js";
import type { BrokerPlace, RoleOptions } from "./roles.js";

/** Opens each shard of a broker that has not started yet, and reports what it holds for a metadata rebuild. */
export async function inspectShards(options: RoleOptions & BrokerPlace, identity: Identity): Promise<ShardInspection> {
  const { data, disk, clock, logger, segmentBytes = DEFAULTS.segmentBytes } = options;
  const found: ShardInspection = { copies: [], topics: [], groups: [] };
  const ignore = (): void => undefined;
  for (const shard of await listShardIds(disk, data)) {
    const directory = shardDirectory(data, shard);
    // What is left of a replica that was moved to another broker.
    if (!(await disk.list(directory)).some((name: string): boolean => name === "copy" || name.endsWith(".log")))
      continue;
    const report = create(CopyReportSchema, { shard, broker: identity.broker });
    found.copies.push(report);
    const mark = new ReplicaMark(disk, directory, identity.clusterId);
    await mark.read();
    const opening = { id: shard, directory, disk, clock, logger, segmentBytes, synced: ignore, failed: ignore };
    const replica = await ShardEngine.open(opening).catch((caught: unknown): undefined => {
      if (GantryError.from(caught).code !== "DATA_DAMAGED") throw caught;
      return void logger.error(
        { shard, err: caught },
        "A replica cannot be opened, and counts as empty in the rebuild",
      );
    });
    if (!replica) continue;
    const { topics, groups } = replica.definitions();
    for (const topic of topics) found.topics.push(create(HeldTopicSchema, { shard, topic }));
    for (const group of groups) found.groups.push(create(HeldGroupSchema, { shard, group }));
    report.epoch = replica.lastEpoch;
    report.synced = replica.log.endPosition;
    if (mark.isComplete) report.fitness = replica.log.damage.length > 0 ? Fitness.HURT : Fitness.FIT;
    await replica.close();
  }
  return found;
}
