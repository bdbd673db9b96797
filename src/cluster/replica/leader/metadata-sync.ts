/**
 * Keeps a leading shard and the name server in step. The shard logs the topics and groups that the name server has
 * defined or deleted. The name server stores a ceiling above the shard's offsets, for a forced leader to jump past.
 */
import type { GroupDefinition, TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { Tombstone } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { type ErrorCode, GantryError } from "../../../common/model/errors.js";
import type { GroupRef, ShardApi } from "../../../common/model/shard-api.js";
import { type Timer, sleep } from "../../../common/util/clock.js";
import type { ShardEngine } from "../../../engine/shard/shard-engine.js";
import { isNearCeiling, offsetCeilingOf } from "../../nameserver/placement/offset-ceiling.js";
import type { ReplicaContext } from "../replica-context.js";

/** The caller that changes a definition tells the shards itself. This delay only matters when that fails. */
const RETRY_MS = 1000;
const CEILING_REVIEW_MS = 60_000;

interface LedShard extends Pick<ReplicaContext, "nameServer" | "clock" | "logger"> {
  readonly engine: ShardEngine;
  readonly api: ShardApi;
  readonly epoch: number;
}

/** Before serving. An offset jump may have passed the ceiling, and no client may see such an offset until it is raised. */
export async function syncMetadata(led: LedShard, isStillLeading: () => boolean): Promise<void> {
  await tryReconcile(led);
  while (isStillLeading() && !(await keepCeilingAhead(led))) await sleep(led.clock, RETRY_MS);
}

/** While serving, until the returned timer is cancelled. */
export function keepMetadataInSync(led: LedShard): Timer {
  const { nameServer, clock } = led;
  let isCancelled = false;
  let retry: Timer | undefined;
  const reconcileNow = (): void => void tryReconcile(led).then((isDone) => isDone || reconcileSoon());
  const reconcileSoon = (): void => {
    if (isCancelled) return;
    retry ??= clock.after(RETRY_MS, (): void => {
      retry = undefined;
      reconcileNow();
      // The format version may have just risen, so that earlier jumps now need a ceiling.
      void keepCeilingAhead(led);
    });
  };
  const reviewCeiling = (): void => {
    ceilingReview = clock.after(CEILING_REVIEW_MS, reviewCeiling);
    void keepCeilingAhead(led);
  };
  let ceilingReview = clock.after(CEILING_REVIEW_MS, reviewCeiling);
  const unwatch = nameServer.watchDefinitions(reconcileSoon);
  // Changes that were made during the start could not reach the shard. It is serving by the next microtask.
  queueMicrotask(reconcileNow);
  return {
    cancel: (): void => {
      isCancelled = true;
      unwatch();
      retry?.cancel();
      ceilingReview.cancel();
    },
  };
}

/** Returns whether the offsets are below the ceiling, if the cluster keeps one. Never fails. */
async function keepCeilingAhead({ nameServer, logger, engine, api, epoch }: LedShard): Promise<boolean> {
  const { highestOffset } = engine;
  const record = nameServer.shard(api.id)!;
  if (!nameServer.allowsFormat(2) || !isNearCeiling(record, highestOffset)) return true;
  try {
    return await nameServer.changes.raiseCeiling(api.id, epoch, highestOffset);
  } catch (err) {
    logger.debug({ shard: api.id, err }, "A shard's offset ceiling could not be raised yet");
    return highestOffset < offsetCeilingOf(record);
  }
}

/** Never fails, because a shard can serve without the name server. Returns whether it succeeded. */
async function tryReconcile(led: LedShard): Promise<boolean> {
  try {
    await reconcile(led);
    return true;
  } catch (err) {
    led.logger.debug({ shard: led.api.id, err }, "A shard could not apply the name server's metadata yet");
    return false;
  }
}

function failedWith(caught: unknown, code: ErrorCode): boolean {
  return caught instanceof GantryError && caught.code === code;
}

/**
 * Makes the shard log the definitions that it missed. Only a tombstone makes it drop a topic or group. If the shard has
 * logged a drop and the name server still has the definition, the shard is right, and the definition is deleted.
 */
async function reconcile({ api: shard, engine, nameServer }: LedShard): Promise<void> {
  const held = engine.definitions();
  const { topics, groups, tombstones } = nameServer.assignment(shard.id);
  const versions = new Map<string, number>();
  for (const { id, version } of [...held.topics, ...held.groups]) versions.set(id, version);
  const isNewer = ({ id, version }: TopicDefinition | GroupDefinition): boolean => version > (versions.get(id) ?? 0);

  const drop = async ({ id, topic }: Tombstone): Promise<void> => {
    await (topic ? shard.dropTopic(id) : shard.dropGroup(id));
    await nameServer.confirmDrop(id, shard.id);
  };
  const defineTopic = (topic: TopicDefinition): Promise<unknown> =>
    shard.defineTopic(topic).catch((caught: unknown): Promise<unknown> => {
      if (!failedWith(caught, "TOPIC_NOT_FOUND")) throw caught;
      return nameServer.deleteTopic(topic.id);
    });
  const defineGroup = (ref: GroupRef): Promise<unknown> =>
    shard.defineGroup(ref).catch((caught: unknown): Promise<unknown> | undefined => {
      if (failedWith(caught, "TOPIC_NOT_FOUND")) return undefined;
      if (!failedWith(caught, "GROUP_NOT_FOUND")) throw caught;
      return nameServer.deleteGroup(ref.group);
    });

  await Promise.all(tombstones.map(drop));
  await Promise.all(topics.filter(isNewer).map(defineTopic));
  await Promise.all(groups.filter(({ group }: GroupRef): boolean => isNewer(group)).map(defineGroup));
}
