import { existsSync } from "node:fs";
import { mkdir, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, it, vi } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { encodeChecked } from "../../../src/engine/log/disk/checked-file.js";
import { group, leasesOf, start, temporaryDirectory, topic } from "../grpc/harness.js";

/** A stopped server's directory: 16 messages, 6 of them acknowledged by a group with settings of its own. */
async function usedDirectory() {
  const data = await temporaryDirectory();
  const { server, fill, admin, consumer } = await start({ data });
  await fill(2);
  await admin.updateTopic({ topic: { name: topic, retentionMs: 0n } });
  await admin.createGroup({ group: { topic, name: group, maxAttempts: 3 } });
  await consumer.ack({ leases: leasesOf(await consumer.pull({ topic, group, maxMessages: 6 }).take(6)) });
  await server.close();
  return data;
}

async function expectIntact(data: string, logger = silentLogger) {
  const { server, admin, readAll, count, nameServer } = await start({ data, logger, autoCreateTopics: false });
  expect(await readAll()).toHaveLength(16);
  expect(await count("ready")).toBe(10);
  expect((await admin.listTopics()).topics).toMatchObject([{ name: topic, retentionMs: 0n }]);
  expect((await admin.listGroups()).groups).toMatchObject([{ name: group, maxAttempts: 3 }]);
  const { shards } = await nameServer.describeCluster();
  await server.close();
  return shards.map(({ epoch }) => epoch);
}

const HARMS = {
  emptied: () => Buffer.alloc(0),
  halved: (bytes: Buffer) => bytes.subarray(0, bytes.length >> 1),
  zeroed: (bytes: Buffer) => Buffer.alloc(bytes.length),
};

describe("startServer", () => {
  it("uses a free port and a temporary directory, which close removes", async () => {
    const server = await startServer();
    expect(server.address).toMatch(/^127\.0\.0\.1:\d+$/);
    expect(await readdir(join(server.data, "shards"))).toEqual(["0"]);
    await Promise.all([server.close(), server.close()]);
    expect(existsSync(server.data)).toBe(false);
  });

  it.each([
    [{ port: 1 }, /Unknown field "port"/],
    [{ shards: 0 }, /shards must be/],
    [{ segmentBytes: 100_000 }, /multiple of 8 KiB/],
    [{ listen: "7440" }, /HOST:PORT/],
    [{ autoCreateTopics: "no" }, /true or false/],
    [{ logger: {} }, /logger must be/],
  ])("refuses %j", async (options, message) => {
    await expect(startServer(options as never)).rejects.toThrow(message);
  });

  it("names a port in use and a locked directory, and holds on to nothing after failing", async () => {
    const [data, other] = [await temporaryDirectory(), await temporaryDirectory()];
    const { server } = await start({ data });
    await expect(startServer({ data: other, listen: server.address })).rejects.toThrow(/port is in use/);
    expect(await readdir(other)).toEqual([]);
    await expect(startServer({ data })).rejects.toMatchObject({ code: "DIRECTORY_LOCKED" });
    await server.close();
    await start({ data, listen: server.address });
  });
});

describe("a data directory", () => {
  it("keeps messages, settings and progress, and each start takes a new epoch", async () => {
    const data = await usedDirectory();
    expect([await expectIntact(data), await expectIntact(data)]).toEqual([
      [2, 2],
      [3, 3],
    ]);
  });

  it("keeps the number of shards that it was made with", async () => {
    const { nameServer } = await start({ data: await usedDirectory(), shards: 5 });
    expect((await nameServer.describeCluster()).shards).toHaveLength(2);
  });

  it("is not made in a folder that holds other files, or in a file's place", async () => {
    const data = await temporaryDirectory();
    await mkdir(join(data, "lost+found"));
    await writeFile(join(data, "thesis.txt"), "mine");
    await expect(startServer({ data })).rejects.toThrow(/not a Gantry data directory.*"thesis.txt"/);
    expect(await readdir(data)).toEqual(["lost+found", "thesis.txt"]);
    await expect(startServer({ data: join(data, "thesis.txt") })).rejects.toMatchObject({ code: "DIRECTORY_UNUSABLE" });
    await rm(join(data, "thesis.txt"));
    await start({ data });
  });

  it("of a newer format is refused untouched", async () => {
    const data = await temporaryDirectory();
    await writeFile(join(data, "identity"), encodeChecked({ kind: "identity", version: 3 }, Buffer.alloc(0)));
    await expect(startServer({ data })).rejects.toMatchObject({ code: "FORMAT_UNSUPPORTED" });
    expect(await readdir(data)).toEqual(["identity"]);
  });

  it("stops and names the folder of a missing shard, with or without its metadata", async () => {
    const data = await usedDirectory();
    await rm(join(data, "shards", "1"), { recursive: true });
    await expect(startServer({ data })).rejects.toThrow(/shards\/1" is missing/);
    await rm(join(data, "metadata"));
    await expect(startServer({ data })).rejects.toThrow(/shards\/1" is missing/);
  });
});

describe("the metadata file", () => {
  it.each([...Object.keys(HARMS), "deleted"])("is rebuilt from the shards when it is %s", async (harm) => {
    const data = await usedDirectory();
    const path = join(data, "metadata");
    await (harm === "deleted" ? rm(path) : writeFile(path, HARMS[harm](await readFile(path))));
    const warn = vi.fn();
    expect(await expectIntact(data, { ...silentLogger, warn })).toEqual([2, 2]);
    expect(warn).toHaveBeenCalledWith({ restored: expect.any(Number) }, expect.stringMatching(/restored/));
    warn.mockClear();
    await expectIntact(data, { ...silentLogger, warn });
    expect(warn).not.toHaveBeenCalled();
  });

  it("gives way to the shards when it is older, also for a topic that was deleted and created again", async () => {
    const data = await usedDirectory();
    const older = await readFile(join(data, "metadata"));
    const first = await start({ data });
    await first.admin.deleteTopic({ topic });
    await first.fill(3);
    await first.server.close();
    await writeFile(join(data, "metadata"), older);
    const { readAll, admin } = await start({ data });
    expect(await readAll()).toHaveLength(24);
    expect((await admin.listTopics()).topics).toHaveLength(1);
    expect((await admin.listGroups()).groups).toEqual([]);
  });

  it("of another cluster is refused", async () => {
    const [data, other] = [await usedDirectory(), await usedDirectory()];
    await writeFile(join(data, "metadata"), await readFile(join(other, "metadata")));
    await expect(startServer({ data })).rejects.toThrow(/metadata" is from another cluster/);
  });
});

describe("the identity file", () => {
  it.each(Object.keys(HARMS))("is named when it is %s, and written again once it is deleted", async (harm) => {
    const data = await usedDirectory();
    const path = join(data, "identity");
    await writeFile(path, HARMS[harm](await readFile(path)));
    await expect(startServer({ data })).rejects.toThrow(/identity" is damaged.*delete it/);
    await rm(path);
    await expectIntact(data);
  });
});
