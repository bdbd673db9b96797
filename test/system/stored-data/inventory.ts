// All that a server says of its content, through calls that the release has too.
import type { Client, Message, PendingMessage } from "../../../src/client/index.js";

/** Kept beside the data directories in each archive. */
export interface Manifest {
  writtenAtMs: number;
  /** An administrator's. It opens only these directories. */
  token: string;
  inventory: Awaited<ReturnType<typeof takeInventory>>;
}

export const CLUSTER_KEY = "only-for-the-stored-data-of-tests";
/** Each has the same content. The first's is in a snapshot, and the second's is replayed after a crash. */
export const TOPICS = ["snapshotted", "replayed"];

export async function all<Item>(items: AsyncIterable<Item>): Promise<Item[]> {
  const list: Item[] = [];
  for await (const item of items) list.push(item);
  return list;
}

function plain(message: Message | PendingMessage) {
  const { id, tag, orderKey, lookupKeys, properties, queue, offset, storedAt, body } = message as Message;
  return {
    id,
    tag,
    orderKey,
    lookupKeys,
    properties,
    queue,
    offset,
    storedAt,
    body: Buffer.from(body).toString("hex"),
  };
}

async function ofGroup({ admin }: Client, topic: string, name: string) {
  const { status, ...settings } = await admin.describeGroup({ topic, name });
  const letters = await all(admin.listDeadLetters({ topic, group: name }));
  return {
    settings,
    queues: status.queues.map(({ queue, member, offset, nextOffset, retrying, dead, missed, skipped }) => {
      return { queue, member, offset, nextOffset, retrying, dead, missed, skipped };
    }),
    members: status.members.map((member) => member.name),
    blockers: status.blockers.toSorted((a, b) => a.queue - b.queue || a.offset - b.offset),
    deadLetters: letters.map((letter) => ({ ...letter, message: plain(letter.message) })),
  };
}

async function ofTopic(client: Client, topic: string) {
  const { admin } = client;
  const messages = await all(client.read({ topic, onGap: () => undefined }));
  const delayed = await all(admin.findMessages({ topic, delayed: true }));
  const groups = await admin.listGroups({ topic });
  return {
    description: await admin.describeTopic(topic),
    messages: messages.sort((a, b) => a.queue - b.queue || a.offset - b.offset).map(plain),
    delayed: delayed.map(({ message, dueAt }) => ({ message: plain(message), dueAt })),
    transactions: await all(admin.listTransactions({ topic })),
    groups: await Promise.all(groups.map(({ name }) => ofGroup(client, topic, name))),
  };
}

export async function takeInventory(client: Client) {
  const topics = await client.admin.listTopics();
  const inventory = {
    topics: await Promise.all(topics.map(({ name }) => ofTopic(client, name))),
    principals: await all(client.access.listPrincipals()),
    settings: (await client.admin.describeCluster()).settings,
  };
  return JSON.parse(JSON.stringify(inventory)) as typeof inventory;
}
