/** Opens one topic in a backup. The backup is only read: its shards are opened through links in a temporary folder. */
import { createHash } from "node:crypto";
import fs from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { GroupDefinition, TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { nodeDisk as disk } from "../../engine/log/disk/node-disk.js";
import { quotePath } from "../../engine/log/disk/storage-errors.js";
import { cloneShard } from "../../engine/offline/clone-shard.js";
import { ShardContents } from "../../engine/offline/topic-contents.js";
import type { TopicState } from "../../engine/state/topics.js";
import { listShardIds } from "../data/data-directory.js";
import { explainWriteError, listBackups, readCatalog, shardIn } from "./backup-folder.js";

/** Starts the names of the groups that mark a topic as being restored. */
export const MARK_PREFIX = "restoring-";

export interface BackedUpTopic {
  readonly definition: TopicDefinition;
  readonly groups: readonly GroupDefinition[];
  readonly parts: readonly { shard: ShardContents; topic: TopicState }[];
  /** Differs between topics, and between backups that hold different things. */
  readonly fingerprint: string;
}

/** In a folder of backups, the newest that has the topic. In later ones it may be deleted, or half restored. */
export async function newestWith(from: string, name: string): Promise<string> {
  for (const backup of await listBackups(from)) {
    const catalog = await readCatalog(join(from, backup));
    const groups = catalog?.topics.has(name) && catalog.groupsOf(catalog.topics.get(name)!.id);
    if (groups && !groups.some(({ settings }) => settings!.name.startsWith(MARK_PREFIX))) return join(from, backup);
  }
  return from;
}

function newest<Definition extends { id: string; version: number }>(all: readonly Definition[]): Definition[] {
  return [...new Map(all.toSorted((a, b) => a.version - b.version).map((one) => [one.id, one])).values()];
}

function findTopic(backup: string, name: string, id: string | undefined, shards: ShardContents[]): BackedUpTopic {
  const parts = shards.flatMap((shard) =>
    [...shard.state.topics.byId.values()]
      .filter((topic) => (id === undefined ? topic.name === name : topic.id === id))
      .map((topic) => ({ shard, topic })),
  );
  const [definition, another] = newest(parts.map(({ topic }) => topic.definition));
  if (!definition || another) {
    throw new GantryError("TOPIC_NOT_FOUND", `The backup ${quotePath(backup)} has no topic ${quote(name)}.`, {
      hint: "Check the name, or give --from a backup from before the topic was deleted.",
    });
  }
  const missing = definition.queueShards.find((one) => !parts.some(({ shard }) => shard.state.shard === one));
  if (missing !== undefined) {
    throw new GantryError(
      "DIRECTORY_UNUSABLE",
      `The backup ${quotePath(backup)} lacks the queues of topic ${quote(name)} on shard ${missing}.`,
      {
        hint: "Use a backup of the whole cluster, or an earlier one.",
      },
    );
  }
  const groups = parts.flatMap(({ shard, topic }) =>
    shard.state.groups.ofTopic(topic.id).map((group) => group.definition),
  );
  const ends = parts.map(({ shard }) => `${shard.state.epoch}:${shard.endPosition}`);
  const fingerprint = createHash("sha256")
    .update([definition.id, ...ends].join())
    .digest("hex")
    .slice(0, 16);
  return { definition, groups: newest(groups), parts, fingerprint };
}

export async function withBackedUpTopic<Result>(
  backup: string,
  name: string,
  use: (topic: BackedUpTopic) => Promise<Result>,
): Promise<Result> {
  const listed = (await readCatalog(backup))?.topics.get(name);
  const explain = (caught: unknown): never => {
    throw explainWriteError(caught, tmpdir(), "set TMPDIR to a folder on another disk");
  };
  const scratch = await fs.mkdtemp(join(tmpdir(), "gantry-restore-")).catch(explain);
  const shards: ShardContents[] = [];
  try {
    for (const id of await listShardIds(disk, backup)) {
      if (listed && !listed.queueShards.includes(id)) continue;
      await cloneShard(shardIn(backup, id), shardIn(scratch, id), fs.symlink).catch(explain);
      shards.push(await ShardContents.open(shardIn(scratch, id)).catch(explain));
    }
    return await use(findTopic(backup, name, listed?.id, shards));
  } finally {
    await Promise.allSettled(shards.map((shard) => shard.close()));
    await fs.rm(scratch, { recursive: true, force: true });
  }
}
