// What release 0.1.0 stored opens whole. write.ts made the archives, and says what is in them.
import { execFileSync } from "node:child_process";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it, onTestFinished } from "vitest";
import { listShardIds, readIdentity, shardDirectory } from "../../../src/server/data/data-directory.js";
import { startBroker, startNameServer, startNode } from "../../../src/server/node/start-node.js";
import { type Client, connect } from "../../../src/client/index.js";
import { decodeEvent, isCarried, isRun } from "../../../src/engine/state/records/records.js";
import { INDEXER_VERSION, indexRecord } from "../../../src/engine/state/records/terms.js";
import { AdjustableClock } from "../../../src/common/util/adjustable-clock.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { nodeDisk as disk } from "../../../src/engine/log/disk/node-disk.js";
import { verifyLogStore } from "../../../src/engine/offline/verify-log.js";
import { temporaryDirectory } from "../../server/grpc/harness.js";
import { runGantry } from "../../support/gantry-process.js";
import { all, CLUSTER_KEY, type Manifest, takeInventory, TOPICS } from "./inventory.js";

const HOUR_MS = 3_600_000;
const DIRECTORIES = { lone: ["server"], cluster: ["nameserver", "a", "b", "c"], damaged: ["server"] };
type Archive = keyof typeof DIRECTORIES;

async function unpack(archive: Archive) {
  const root = await temporaryDirectory();
  execFileSync("tar", ["-xzf", join(import.meta.dirname, "0.1.0", `${archive}.tar.gz`)], { cwd: root });
  writeFileSync(join(root, "key"), CLUSTER_KEY, { mode: 0o600 });
  const manifest: Manifest = JSON.parse(readFileSync(join(root, "manifest.json"), "utf8"));
  return { root, manifest, directories: DIRECTORIES[archive].map((name) => join(root, name)) };
}

/** Today's servers over the directories, with a clock that is `afterMs` past the time of writing. */
async function open({ root, manifest }: Awaited<ReturnType<typeof unpack>>, afterMs: number) {
  const clock = new AdjustableClock(systemClock);
  clock.advance(manifest.writtenAtMs + afterMs - Date.now());
  const at = (name: string) => ({ data: join(root, name), clusterKey: join(root, "key"), disk, clock });
  const isLone = existsSync(join(root, "server"));
  const first = await (isLone ? startNode(at("server")) : startNameServer(at("nameserver")));
  const names = isLone ? [] : DIRECTORIES.cluster.slice(1);
  const brokers = await Promise.all(
    names.map((name) => startBroker({ ...at(name), name, nameServers: [first.address] })),
  );
  const client = connect(first.address, { token: manifest.token });
  const close = async () => {
    await client.close();
    for (const node of [first, ...brokers]) await node.close();
  };
  onTestFinished(close);
  await expect.poll(async () => (await client.admin.describeCluster()).formatVersion).toBe(2);
  return { client, close };
}

/** The one change that an upgrade makes: groups with the old default of a week hold their messages for good. */
function upgraded(inventory: Manifest["inventory"]): Manifest["inventory"] {
  const changed = structuredClone(inventory);
  for (const { settings } of changed.topics.flatMap(({ groups }) => groups))
    if (settings.maxIdleMs === 7 * 24 * HOUR_MS) settings.maxIdleMs = 0;
  return changed;
}

async function found(client: Client, query: Parameters<Client["admin"]["findMessages"]>[0]): Promise<string[]> {
  return (await all(client.admin.findMessages(query))).map(({ message }) => message.id);
}

async function expectFound(client: Client, { topics }: Manifest["inventory"]): Promise<void> {
  for (const { description, messages, delayed, transactions } of topics) {
    const topic = description.name;
    for (const { id } of [...messages, ...delayed.map(({ message }) => message), ...transactions])
      expect(await found(client, { topic, id })).toEqual([id]);
    for (const { id, orderKey, lookupKeys } of messages) {
      if (orderKey) expect(await found(client, { topic, orderKey })).toContain(id);
      for (const lookupKey of lookupKeys) expect(await found(client, { topic, lookupKey })).toEqual([id]);
    }
  }
}

async function consumed(client: Client, topic: string, group: string, limit: number, member?: string) {
  const texts: string[] = [];
  await client.consume({ topic, group, limit, ...(member && { member }) }, (one) => void texts.push(one.text())).closed;
  return texts.sort();
}

/** Three hours on: the retry and the timers are due. */
async function expectWorkToGoOn(client: Client, { topics }: Manifest["inventory"], topic: string): Promise<void> {
  const { admin } = client;
  const { messages, delayed, transactions } = topics.find(({ description }) => description.name === topic)!;
  const idOf = (text: string) => messages.find(({ body }) => body === Buffer.from(text).toString("hex"))!.id;
  await expect.poll(async () => (await admin.describeTopic(topic)).status.delayed).toBe(0);
  const producer = client.producer();
  for (const [message, id] of [
    [{ idempotencyKey: "once" }, idOf("once")],
    [{ idempotencyKey: "keyed once", orderKey: "once" }, idOf("keyed once")],
    [{ idempotencyKey: "pending" }, delayed[0]!.message.id],
  ] as const) {
    expect(await producer.send(topic, { body: "again", ...message })).toMatchObject({ id, duplicate: true });
  }
  await admin.commitTransaction(transactions[0]!.id);
  const { id } = await producer.send(topic, { body: "new", tag: "order" });
  // The release's serials are small, and the same in every cluster.
  expect(id.slice(12)).not.toMatch(/^00/);

  expect(await consumed(client, topic, "moved", 3)).toEqual(["new", "parked", "pending"]);
  expect(await consumed(client, topic, "caches", 1, "east")).toEqual(["new"]);
  expect(await consumed(client, topic, "billing", 4)).toEqual(["new", "retried 0", "retried 1", "skipped 1"]);
  await admin.redriveDeadLetters({ topic, group: "billing", all: true });
  expect(await consumed(client, topic, "billing", 2)).toEqual(["dead 0", "dead 1"]);
  for (const name of ["moved", "caches", "billing"]) {
    const { queues } = (await admin.describeGroup({ topic, name })).status;
    for (const queue of queues) expect(queue, name).toMatchObject({ ready: 0, inFlight: 0, retrying: 0, dead: 0 });
  }
}

describe.each(["lone", "cluster"] as const)("the release's %s data", (archive) => {
  it("opens whole, is upgraded, and goes on", async () => {
    const unpacked = await unpack(archive);
    const { inventory } = unpacked.manifest;
    const first = await open(unpacked, 0);
    await expect.poll(() => takeInventory(first.client)).toMatchObject(upgraded(inventory));
    await expectFound(first.client, inventory);
    await first.close();

    const { client, close } = await open(unpacked, 3 * HOUR_MS);
    for (const topic of TOPICS) await expectWorkToGoOn(client, inventory, topic);
    const together = () => found(client, { topic: "carried", lookupKey: "together", pageSize: 1 });
    await expect.poll(async () => new Set(await together()).size).toBe(2);
    expect(await together()).toHaveLength(2);
    await close();

    for (const data of unpacked.directories) {
      expect((await readIdentity(disk, data))!.formatVersion).toBe(2);
      const { code, stdout, stderr } = await runGantry(["verify", "--data", data]);
      expect(code, stdout + stderr).toBe(0);
    }
  });
});

it("opens a directory in which the release had met damage", async () => {
  const unpacked = await unpack("damaged");
  const { client } = await open(unpacked, 0);
  expect(await takeInventory(client)).toMatchObject(unpacked.manifest.inventory);
});

it("has every kind of record that the release wrote", async () => {
  const kinds = new Set<string>();
  for (const archive of ["lone", "damaged"] as const) {
    const [data] = (await unpack(archive)).directories as [string];
    for (const id of await listShardIds(disk, data)) {
      await verifyLogStore({
        ...{
          disk,
          shard: id,
          directory: shardDirectory(data, id),
          indexer: indexRecord,
          indexerVersion: INDEXER_VERSION,
        },
        onRecord: (record) =>
          kinds.add(`${isCarried(record) ? "carried " : ""}${isRun(record) ? "run" : decodeEvent(record).case}`),
      });
    }
  }
  const expected = `run, carried run, carried delayed, epochStarted, topicDefined, topicDropped, groupDefined, groupDropped,
    presence, progress, trim, timersFired, transactionChecked, segmentRemoved, offsetsJumped, timersLost, batchStored,
    idempotencyKeys, deadLetter, delayed, delayCancelled, half, transactionStep`;
  expect(expected.split(/,\s+/).filter((kind) => !kinds.has(kind))).toEqual([]);
});
