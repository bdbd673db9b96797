import fs from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { repairData } from "../../../src/server/maintenance/repair-data.js";
import { verifyData } from "../../../src/server/maintenance/verify-data.js";
import { encodeChecked } from "../../../src/engine/log/disk/checked-file.js";
import { runGantry } from "../../support/gantry-process.js";
import {
  damageText,
  filesIn,
  fingerprint,
  flipBit,
  places,
  populate,
  readAll,
  useFolders,
  withServer,
} from "../disks/harness.js";

const folder = useFolders();
let base: string;
let stored: string[];
beforeAll(async () => {
  base = folder();
  stored = await withServer(base, (client) => populate(client, base));
});

test("the command says what is lost, asks first, and keeps the damaged file", async () => {
  const data = folder(base);
  const name = damageText(data, "order 20.");
  const before = fingerprint(data);
  const unasked = await runGantry(["repair", "--data", data]);
  expect(unasked).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('Offsets 10 to 10 of queue 0 in topic "orders" are lost'),
  });
  expect(fingerprint(data)).toEqual(before);
  const { code, stdout } = await runGantry(["repair", "--data", data, "--yes", "--json"]);
  expect([code, fingerprint(JSON.parse(stdout).keptIn)]).toEqual([0, before.filter((one) => one.startsWith(name))]);
  expect(await verifyData(data)).toMatchObject({
    ok: true,
    findings: [{ severity: "notice", text: expect.stringContaining("10 to 10") }],
  });
});

test("a shard that has lost both snapshots gets a state from its log, and jumps", async () => {
  const data = folder(base);
  for (const name of filesIn(data)) if (name.endsWith(".snapshot")) flipBit(join(data, name), 100);
  await expect(withServer(data, readAll)).rejects.toThrow(/gantry repair/);
  const { keptIn } = await repairData(await verifyData(data));
  expect([filesIn(keptIn!).length, (await verifyData(data)).findings]).toEqual([2, []]);
  await withServer(data, async (client) => {
    expect(places((await readAll(client)).messages)).toEqual(stored);
    const { status } = await client.admin.describeTopic("orders");
    expect(status).toMatchObject({
      delayed: 1,
      undecided: 1,
      queues: [0, 1].map(() => ({ messages: 30, jumps: [{ fromOffset: 30, cause: "repair" }] })),
    });
    expect((await client.producer().send("orders", { body: "next" })).offset).toBeGreaterThan(1e9);
    const seen = new Set<string>();
    client.consume({ topic: "orders", group: "billing" }, ({ id }) => void seen.add(id));
    await expect.poll(() => seen.size).toBe(61);
  });
});

test.each(["its folder", "its folder and the metadata"])(
  "a shard that has lost %s starts afresh, and jumps",
  async (what) => {
    const data = folder();
    const send = (client) => Promise.all([0, 1].map((queue) => client.producer().send("orders", { body: "m", queue })));
    await withServer(
      data,
      (client) => client.admin.createTopic({ name: "orders", queues: 2 }).then(() => send(client)),
      2,
    );
    fs.rmSync(join(data, "shards/1"), { recursive: true });
    if (what.includes("metadata")) fs.rmSync(join(data, "metadata"));
    await repairData(await verifyData(data));
    const offsets = (await withServer(data, send)).map(({ offset }) => offset).sort((a, b) => a - b);
    expect([offsets[0], offsets[1] > 1e9]).toEqual([1, true]);
  },
);

test("a running server's directory, and a replica that others can repair, are left alone", async () => {
  const data = folder(base);
  damageText(data, "order 20.");
  const found = await verifyData(data);
  await withServer(data, () => expect(repairData(found)).rejects.toMatchObject({ code: "DIRECTORY_LOCKED" }));
  const mark = join(data, "shards/0/copy");
  const replicated = Buffer.concat([fs.readFileSync(mark).subarray(-9, -1), Buffer.of(1)]);
  fs.writeFileSync(mark, encodeChecked({ kind: "shard-copy", version: 1 }, replicated));
  const before = fingerprint(data);
  expect((await repairData(await verifyData(data))).left).toEqual([expect.stringContaining("has other replicas")]);
  expect(fingerprint(data)).toEqual(before);
});

test("the scrub finds damage that nobody has read, and a lookup owns up to it", async () => {
  const data = folder(base);
  const name = damageText(data, "order 20.");
  const index = filesIn(data).findLast((one) => one.endsWith(".index"))!;
  flipBit(join(data, index), 4200);
  await withServer(data, async ({ admin }, logs) => {
    await expect
      .poll(() => [name, index].map((file) => logs.some((line) => line.includes(file))))
      .toEqual([true, true]);
    let count = 0;
    const find = async () => {
      for await (const _ of admin.findMessages({ topic: "orders", lookupKey: "all" })) count++;
    };
    await expect(find()).rejects.toMatchObject({ code: "DATA_DAMAGED" });
    expect(count).toBe(59);
    expect((await admin.describeCluster()).risks[0]).toMatchObject({ kind: "damage", shards: [0] });
  });
});

test("a lookup still owns up to a lost message after a repair", async () => {
  const data = folder(base);
  damageText(data, "order 20.");
  await repairData(await verifyData(data));
  await withServer(data, async ({ admin }) => {
    let count = 0;
    const find = async (since?: Date) => {
      for await (const _ of admin.findMessages({ topic: "orders", lookupKey: "all", since })) count++;
    };
    await expect(find()).rejects.toMatchObject({ code: "DATA_DAMAGED" });
    await find(new Date(Date.now() + 3_600_000));
    expect(count).toBe(59);
  });
});
