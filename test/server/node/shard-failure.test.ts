import { describe, expect, it } from "vitest";
import { HealthCheckResponse_ServingStatus as ServingStatus } from "../../../gen/grpc/health/v1/health_pb.js";
import { Mode } from "../../../gen/gantry/v1/group_pb.js";
import { group, LATEST, topic } from "../grpc/harness.js";
import { startSimulated } from "../grpc/simulated-node.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";

const SHARD_1 = /shards\/1\//;

/** Fails shard 1, and keeps it from reopening until the returned function is called. */
async function failShard({ disk, producer }: Awaited<ReturnType<typeof startSimulated>>) {
  for (let count = 0; count < 100; count++) disk.failNextSync(SHARD_1);
  await expect(producer.send({ topic, messages: [{ queue: 1 }] })).rejects.toMatchObject({
    status: "UNAVAILABLE",
    outcomeUnknown: true,
  });
  return () => disk.clearFaults();
}

describe("a shard whose sync fails", () => {
  it("fails its own calls, is left out of a pull, shows in the health service, and comes back in a new epoch", async () => {
    const node = await startSimulated();
    const { producer, consumer, health, nameServer, fill, readAll } = node;
    const sent = await fill();
    const watch = health.watch();
    const pull = consumer.pull({ topic, group });
    await pull.next();
    expect((await watch.next()).status).toBe(ServingStatus.SERVING);

    const heal = await failShard(node);
    expect((await watch.next()).status).toBe(ServingStatus.NOT_SERVING);
    expect((await pull.until(({ shardError }) => shardError)).shardError).toMatchObject({ retryable: true });
    const { results } = await producer.send({ topic, messages: [{ queue: 0 }, { queue: 1 }] });
    expect(results.map(({ error }) => error)).toMatchObject([
      undefined,
      { code: "UNAVAILABLE", retryable: true, outcomeUnknown: false },
    ]);

    heal();
    expect((await watch.next()).status).toBe(ServingStatus.SERVING);
    expect((await pull.until(({ members }) => members.length)).members).toHaveLength(2);
    const [first, second] = (await nameServer.describeCluster()).shards;
    expect(second.epoch).toBeGreaterThan(first.epoch);
    expect((await readAll()).map(({ id }) => id)).toEqual(expect.arrayContaining(sent.map(({ id }) => id)));
  });

  it("is left out of a new pull until it is back, unless the pull could miss messages there", async () => {
    const node = await startSimulated();
    const { admin, consumer, fill } = node;
    const sent = await fill();
    for (const settings of [{ name: group }, { name: "late", start: LATEST }, { name: "all", mode: Mode.BROADCAST }])
      await admin.createGroup({ group: { topic, ...settings } });
    const heal = await failShard(node);
    for (const request of [{ group: "late" }, { group: "all", member: "new" }, { group, shards: [0, 1] }])
      await expect(consumer.pull({ topic, ...request }).next()).rejects.toMatchObject({ status: "UNAVAILABLE" });

    const pull = consumer.pull({ topic, group, concurrency: 100 });
    expect((await pull.next()).members).toHaveLength(1);
    expect((await pull.next()).shardError).toMatchObject({ retryable: true });
    const early = await pull.take(sent.length / 2);
    heal();
    expect((await pull.until(({ members }) => members.length)).members).toHaveLength(2);
    const missing = new Set(sent.map(({ id }) => id));
    for (const { id } of early) missing.delete(id);
    expect(missing.size).toBe(sent.length / 2);
    while (missing.size > 0) missing.delete((await pull.take(1))[0].id);
  });

  it("catches up on what was created and deleted while it was down", async () => {
    const node = await startSimulated();
    const { producer, admin, health, fill, count } = node;
    await fill();
    await producer.send({ topic: "doomed", transaction: { group }, messages: [{ queue: 0 }, { queue: 1 }] });
    const heal = await failShard(node);
    await admin.deleteTopic({ topic: "doomed" });
    await expect(admin.createGroup({ group: { topic, name: group, start: LATEST } })).rejects.toMatchObject({
      retryable: true,
      outcomeUnknown: true,
    });
    heal();
    await health.watch().until(({ status }) => status === ServingStatus.SERVING);
    await fill();
    expect(await count("ready")).toBe(8);
    expect((await admin.listTransactions()).transactions).toEqual([]);
  });
});

describe("a power cut between the name server's write and a shard's", () => {
  it("is healed at the next start", async () => {
    const { disk, stop, admin, producer, fill } = await startSimulated();
    await fill(2);
    await admin.createGroup({ group: { topic, name: "moved" } });
    await producer.send({ topic: "doomed", transaction: { group }, messages: [{ queue: 0 }, { queue: 1 }] });
    const shardFiles = disk
      .paths()
      .filter((path) => path.includes("shards/"))
      .map((path) => [path, disk.getFile(path)] as const);
    await admin.createGroup({ group: { topic, name: group, start: LATEST } });
    await admin.seekGroup({ topic, group: "moved", to: LATEST });
    disk.holdSyncs(/shards\//);
    admin.deleteTopic({ topic: "doomed" }).catch(() => undefined);
    await expect.poll(async () => (await admin.listTopics()).topics.length).toBe(1);
    const rebooted = disk.powerCut();
    await stop();
    for (const [path, bytes] of shardFiles) rebooted.setFile(path, bytes);

    const after = await startSimulated(rebooted);
    await after.fill();
    expect([await after.count("ready"), await after.count("ready", "moved")]).toEqual([8, 8]);
    expect((await after.admin.listTransactions()).transactions).toEqual([]);
  });

  it("at any step of the first start leaves a directory that starts", async () => {
    const steps = (await startSimulated()).disk.operationCount;
    for (let step = 1; step < steps; step += 2) {
      const disk = new SimulatedDisk({ seed: step });
      disk.cutAtOperation(step);
      const cut = await startSimulated(disk).catch(() => undefined);
      const { fill, stop, nameServer } = await startSimulated(disk.powerCut());
      await cut?.stop();
      expect((await fill()).filter(({ error }) => error)).toEqual([]);
      expect((await nameServer.describeCluster()).shards).toHaveLength(2);
      await stop();
    }
  });
});
