/** Opens one topic in a backup. The backup is only read: its shards are opened through links in a temporary folder. */
import { createHash } from "node:crypto";
import fs from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { GroupDefinition, TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { FoundMessage } from "../../../gen/gantry/v1/admin_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { nodeDisk as disk } from "../../engine/log/disk/node-disk.js";
import { quotePath } from "../../engine/log/disk/storage-errors.js";
import { cloneShard } from "../../engine/offline/clone-shard.js";
import { type ExportedMessage, ShardContents } from "../../engine/offline/topic-contents.js";
import { WaitingMessages } from "../../engine/offline/waiting-messages.js";
import type { TopicState } from "../../engine/state/topics.js";
import { listShardIds } from "../data/data-directory.js";
import { explainWriteError, listBackups, readCatalog, shardIn } from "./backup-folder.js";

/** Starts the names of the groups that mark a topic as being restored. */
export const MARK_PREFIX = "restoring-";

/** What one shard has of the topic, and what is on its way there. */
export interface TopicPart {
  readonly shard: ShardContents;
  readonly topic: TopicState;
  readonly waiting: WaitingMessages;
}

export interface BackedUpTopic {
  readonly definition: TopicDefinition;
  readonly groups: readonly GroupDefinition[];
  readonly parts: readonly TopicPart[];
  /** Differs between topics, and between backups that hold different things. */
  readonly fingerprint: string;
}

/** Each queue with its messages in order. Those from outboxes come last, and no group has had them. */
export async function* queuesOf({
  shard,
  topic,
  waiting,
}: TopicPart): AsyncGenerator<[number, AsyncGenerator<ExportedMessage>]> {
  const standings = shard.subscriptions(topic).map(() => "pending" as const);
  async function* messagesOf(queue: number, stored: AsyncGenerator<ExportedMessage>): AsyncGenerator<ExportedMessage> {
    yield* stored;
    for await (const message of waiting.inQueue(queue)) yield { message, standings };
  }
  for await (const [queue, stored] of shard.queues(topic)) yield [queue, messagesOf(queue, stored)];
}

export async function* timersOf({ shard, topic, waiting }: TopicPart): AsyncGenerator<FoundMessage[]> {
  yield* shard.timers(topic);
  yield* waiting.timers();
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

async function findTopic(
  backup: string,
  name: string,
  id: string | undefined,
  shards: ShardContents[],
): Promise<BackedUpTopic> {
  const found = shards.flatMap((shard) =>
    [...shard.state.topics.byId.values()]
      .filter((topic) => (id === undefined ? topic.name === name : topic.id === id))
      .map((topic) => ({ shard, topic })),
  );
  const [definition, another] = newest(found.map(({ topic }) => topic.definition));
  if (!definition || another) {
    throw new GantryError("TOPIC_NOT_FOUND", `The backup ${quotePath(backup)} has no topic ${quote(name)}.`, {
      hint: "Check the name, or give --from a backup from before the topic was deleted.",
    });
  }
  const missing = definition.queueShards.find((one) => !found.some(({ shard }) => shard.state.shard === one));
  if (missing !== undefined) {
    throw new GantryError(
      "DIRECTORY_UNUSABLE",
      `The backup ${quotePath(backup)} lacks the queues of topic ${quote(name)} on shard ${missing}.`,
      {
        hint: "Use a backup of the whole cluster, or an earlier one.",
      },
    );
  }
  const parts: TopicPart[] = [];
  for (const { shard, topic } of found)
    parts.push({ shard, topic, waiting: await WaitingMessages.find(shards, shard, topic) });
  const groups = parts.flatMap(({ shard, topic }) =>
    shard.state.groups.ofTopic(topic.id).map((group) => group.definition),
  );
  const ends = shards.map((shard) => `${shard.state.epoch}:${shard.endPosition}`);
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
      await cloneShard(shardIn(backup, id), shardIn(scratch, id), fs.symlink).catch(explain);
      const shard = await ShardContents.open(shardIn(scratch, id)).catch(explain);
      if (!listed || listed.queueShards.includes(id) || shard.outboxFor(listed.id).length > 0) shards.push(shard);
      else await shard.close();
    }
    return await use(await findTopic(backup, name, listed?.id, shards));
  } finally {
    await Promise.allSettled(shards.map((shard) => shard.close()));
    await fs.rm(scratch, { recursive: true, force: true });
  }
}
