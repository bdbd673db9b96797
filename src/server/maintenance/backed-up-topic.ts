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
  /** The transactions that have a message for it, and no outcome. */
  readonly undecided: number;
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

/** The metadata, each shard and each batch in an outbox may have another version of the topic. */
async function newestDefinition(
  name: string,
  listed: TopicDefinition | undefined,
  shards: readonly ShardContents[],
): Promise<TopicDefinition | undefined> {
  const logged = shards
    .flatMap(({ state }) => [...state.topics.byId.values()].map(({ definition }) => definition))
    .filter(({ id, settings }) => (listed ? id === listed.id : settings!.name === name));
  const [found, another] = newest(listed ? [listed, ...logged] : logged);
  if (!found || another) return undefined;
  let definition = found;
  for (const shard of shards) {
    for (const batch of shard.outboxFor(found.id)) {
      const { topic } = await shard.unpack(batch);
      if (topic.version > definition.version) definition = topic;
    }
  }
  return definition;
}

function knowsOf(shard: ShardContents, topic: TopicDefinition): boolean {
  return shard.state.topics.byId.has(topic.id) || shard.outboxFor(topic.id).length > 0 || shard.undecidedFor(topic) > 0;
}

/** `open` adds a shard of the backup to `shards`. */
async function findTopic(
  backup: string,
  name: string,
  open: (id: number) => Promise<ShardContents>,
  shards: Map<number, ShardContents>,
): Promise<BackedUpTopic> {
  const listed = (await readCatalog(backup))?.topics.get(name);
  const ids = await listShardIds(disk, backup);
  for (const id of ids) {
    const shard = await open(id);
    if (!listed || listed.queueShards.includes(id) || knowsOf(shard, listed)) continue;
    shards.delete(id);
    await shard.close();
  }
  const definition = await newestDefinition(name, listed, [...shards.values()]);
  if (!definition) {
    throw new GantryError("TOPIC_NOT_FOUND", `The backup ${quotePath(backup)} has no topic ${quote(name)}.`, {
      hint: "Check the name, or give --from a backup from before the topic was deleted.",
    });
  }
  const parts: TopicPart[] = [];
  for (const id of new Set(definition.queueShards.toSorted((a, b) => a - b))) {
    const shard = shards.get(id) ?? (ids.includes(id) ? await open(id) : undefined);
    // A broker's directory has no metadata, and a replica there that lacks the topic may be far behind its leader.
    const topic = listed || shard?.state.topics.byId.has(definition.id) ? shard?.define(definition) : undefined;
    if (!shard || !topic) {
      throw new GantryError(
        "DIRECTORY_UNUSABLE",
        `The backup ${quotePath(backup)} lacks the queues of topic ${quote(name)} on shard ${id}.`,
        { hint: "Use a backup of the whole cluster, or an earlier one." },
      );
    }
    parts.push({ shard, topic, waiting: await WaitingMessages.find([...shards.values()], shard, topic) });
  }
  const groups = parts.flatMap(({ shard, topic }) =>
    shard.state.groups.ofTopic(topic.id).map((group) => group.definition),
  );
  const undecided = [...shards.values()].reduce((sum, shard) => sum + shard.undecidedFor(definition), 0);
  const ends = [...shards.values()].map((shard) => `${shard.state.epoch}:${shard.endPosition}`);
  const fingerprint = createHash("sha256")
    .update([definition.id, ...ends].join())
    .digest("hex")
    .slice(0, 16);
  return { definition, groups: newest(groups), parts, undecided, fingerprint };
}

export async function withBackedUpTopic<Result>(
  backup: string,
  name: string,
  use: (topic: BackedUpTopic) => Promise<Result>,
): Promise<Result> {
  const explain = (caught: unknown): never => {
    throw explainWriteError(caught, tmpdir(), "set TMPDIR to a folder on another disk");
  };
  const scratch = await fs.mkdtemp(join(tmpdir(), "gantry-restore-")).catch(explain);
  const shards = new Map<number, ShardContents>();
  const open = async (id: number): Promise<ShardContents> => {
    const clone = shardIn(scratch, id);
    await fs.rm(clone.path, { recursive: true, force: true });
    await cloneShard(shardIn(backup, id), clone, fs.symlink).catch(explain);
    const shard = await ShardContents.open(clone).catch(explain);
    shards.set(id, shard);
    return shard;
  };
  try {
    return await use(await findTopic(backup, name, open, shards));
  } finally {
    await Promise.allSettled([...shards.values()].map((shard) => shard.close()));
    await fs.rm(scratch, { recursive: true, force: true });
  }
}
