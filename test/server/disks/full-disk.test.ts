import fs from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { isTransient } from "../../../src/client/connection/failures.js";
import { retry } from "../../../src/client/connection/retry.js";
import { connect } from "../../../src/client/index.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { freePort, ServeProcess } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { body, readAll, useFolders } from "./harness.js";
import { mountSmallDisk } from "./small-disk.js";

const folder = useFolders();

/** A server with the default segment size, on a disk that is no larger than one segment. */
async function onSmallDisk(args: string[] = [], mountOptions = "size=16m") {
  const disk = mountSmallDisk(folder(), mountOptions);
  const http = `127.0.0.1:${await freePort()}`;
  const server = await ServeProcess.start({ data: disk.data, args: [...args, "--http", http] });
  const readiness = async () => (await fetch(`http://${http}/readyz`)).status;
  onTestFinished(() => server.dispose());
  const client = connect(server.address);
  onTestFinished(() => client.close());
  const producer = client.producer();
  const send = (topic: string) =>
    producer.send(topic, { body: body("m", 300_000) }, { timeoutMs: 1000 }).then(
      () => undefined,
      (error) => error,
    );
  const stored = async (topic: string) =>
    (await client.admin.describeTopic(topic)).status.queues.reduce((sum, { messages }) => sum + messages, 0);
  const refusal = async (topic: string) => {
    for (let count = 0; count < 400; count++) {
      const error = await send(topic);
      if (error?.code === "DISK_FULL") return error;
    }
    throw new Error("The disk never filled.");
  };
  const consumeAll = async (topic: string, group: string) => {
    const consumer = client.consume({ topic, group }, () => undefined);
    const left = async () =>
      (await client.admin.describeGroup({ topic, name: group })).status.queues.filter(
        (one) => one.offset < one.nextOffset,
      );
    await consumer.ready;
    await expect.poll(left).toEqual([]);
    await consumer.close();
  };
  return { server, client, send, stored, refusal, consumeAll, readiness, ...disk };
}

describeWith(["root", "mount"], "a really full disk", () => {
  test("names what holds the space, serves consumers and a restart, and takes sends again after a purge", async () => {
    const { server, client, send, stored, refusal, consumeAll } = await onSmallDisk(["--shards", "2"]);
    await client.admin.createTopic({ name: "orders", queues: 2 });
    await client.admin.createGroup({ topic: "orders", name: "billing" });
    await client.producer().send("small", { body: "kept" });
    const { message } = await refusal("orders");
    expect(message).toMatch(
      /Topic "orders" holds 1\d\.\d MiB, kept by group "billing" \(\d+ behind\) and its retention of 72h/,
    );
    expect((await client.admin.describeCluster()).risks[0]).toMatchObject({ kind: "disk-full" });
    const count = await stored("orders");
    await consumeAll("orders", "billing");
    await server.restart();
    expect((await readAll(client)).messages).toHaveLength(count);
    expect((await refusal("orders")).message).toMatch(
      /MiB, kept by (group "billing" \(\d behind\) and )?its retention/,
    );
    await client.admin.purgeTopic("orders");
    await expect.poll(() => send("orders")).toBeUndefined();
    expect((await readAll(client, "small")).messages).toHaveLength(1);
  });

  test("that another program has filled to the last byte still takes acknowledgements, a restart and a deletion", async () => {
    const { server, client, send, stored, refusal, consumeAll, free, fillUp } = await onSmallDisk();
    for (let count = 0; count < 20; count++) await send("orders");
    await client.admin.createTopic({ name: "other" });
    fillUp();
    await refusal("orders");
    await consumeAll("orders", "billing");
    const count = await stored("orders");
    await server.kill();
    fillUp();
    await server.restart();
    expect((await readAll(client)).messages).toHaveLength(count);
    await client.admin.deleteTopic("orders");
    await expect.poll(() => send("other")).toBeUndefined();
    await refusal("other");
    free();
    await expect.poll(() => send("other")).toBeUndefined();
  });

  test.each([
    ["bytes", "fillUp", /is full/],
    ["inodes", "takeInodes", /run out of inodes/],
  ] as const)("that loses its last %s under a burst refuses it whole, and serves on", async (_, exhaust, says) => {
    const disk = await onSmallDisk(["--segment-size", "1MiB"], "size=160m,nr_inodes=300");
    const { client, send, stored } = disk;
    await client.admin.createGroup({ topic: "orders", name: "billing" });
    const half = await client
      .producer({ transactionGroup: "shop", checkTransaction: () => Promise.resolve("unknown"), onError() {} })
      .prepare("orders", { body: body("half", 3_000_000) });
    const producer = client.producer();
    // Sends resume once 20 inodes are free, so the purge must have clearly more segments than that to remove.
    let sent = 120;
    for (let count = 0; count < sent; count++) await producer.send("orders", { body: body("m", 300_000) });
    const reserveBytes = disk.reserveBytes();
    // Not the SDK, which resends until its time is up, and then reports whatever it heard last.
    const channel = openChannel(disk.server.address);
    onTestFinished(() => channel.close());
    const request = { topic: "orders", messages: [{ body: Buffer.alloc(200_000) }] };
    // A shard whose write has failed is reopened, and is unavailable meanwhile.
    const whileReopening = { shouldRetry: isTransient, timeoutMs: 30_000 };
    const refusals = [];
    // A whole burst can fit in one segment, whose inode a snapshot that was under way has just given back.
    for (; refusals.length === 0 && sent < 520; sent += 40) {
      disk[exhaust]();
      const burst = await Promise.allSettled(
        Array.from({ length: 40 }, () => retry(() => channel.unary(Producer.method.send, request), whileReopening)),
      );
      refusals.push(...burst.flatMap((outcome) => (outcome.status === "rejected" ? [outcome.reason] : [])));
    }
    expect(new Set(refusals.map(({ code }) => code))).toEqual(new Set(["DISK_FULL"]));
    expect((await disk.refusal("orders")).message).toMatch(says);
    if (exhaust === "fillUp") await expect(half.commit()).rejects.toMatchObject({ code: "DISK_FULL" });
    expect(disk.reserveBytes()).toBeGreaterThan(reserveBytes * 0.75);
    expect([await stored("orders"), await disk.readiness()]).toEqual([sent - refusals.length, 200]);
    await disk.consumeAll("orders", "billing");
    await client.admin.purgeTopic("orders");
    await expect.poll(() => send("orders")).toBeUndefined();
    await half.commit();
  });

  test("with no byte left is freed by a purge, although a snapshot is larger than the reserve's base", async () => {
    const { client, send, refusal, reserveBytes, fillUp, data } = await onSmallDisk(
      ["--segment-size", "1MiB"],
      "size=96m",
    );
    const count = 6000;
    const group = { topic: "mail", name: "mailer" };
    await client.admin.createGroup({ ...group, backoffMs: [3_600_000] });
    const producer = client.producer();
    await Promise.all(
      Array.from({ length: count }, (_, key) => producer.send("mail", { body: "m", orderKey: `${key}` })),
    );
    // Each failure that blocks a key keeps its error in the state, so a snapshot grows to 6 MB.
    const fail = () => Promise.reject(new Error("e".repeat(1000)));
    const consumer = client.consume({ topic: "mail", group: "mailer", concurrency: 256, onError() {} }, fail);
    const retrying = async () =>
      (await client.admin.describeGroup(group)).status.queues.reduce((sum, queue) => sum + queue.retrying, 0);
    await expect.poll(retrying, { timeout: 30_000 }).toBe(count);
    await consumer.close();
    // These come last, so that no earlier snapshot covers their segments.
    for (let sent = 0; sent < 30; sent++) await send("orders");
    await expect.poll(reserveBytes, { timeout: 30_000 }).toBeGreaterThan(4 * 2 ** 20 + 2 * count * 1000);
    fillUp();
    await refusal("orders");
    const segmentCount = () => fs.readdirSync(join(data, "shards/0")).filter((name) => name.endsWith(".log")).length;
    const before = segmentCount();
    await client.admin.purgeTopic("orders");
    await expect.poll(segmentCount, { timeout: 30_000 }).toBeLessThan(before - 8);
    await expect.poll(() => send("orders"), { timeout: 30_000 }).toBeUndefined();
    expect(await retrying()).toBe(count);
  });

  test("whose reserve has gone too refuses calls and is not ready, until there is room", async () => {
    const { client, data, send, stored, readiness, fillUp, free } = await onSmallDisk();
    await client.admin.createTopic({ name: "orders", queues: 2000 });
    const producer = client.producer();
    await Promise.all(Array.from({ length: 2000 }, (_, queue) => producer.send("orders", { body: "m", queue })));
    // As when the other program takes every piece that is given back.
    fs.truncateSync(join(data, "reserve"));
    fillUp();
    await expect(client.admin.purgeTopic("orders", { timeoutMs: 1500 })).rejects.toMatchObject({ code: "DISK_FULL" });
    expect(await readiness()).toBe(503);
    free();
    await expect.poll(readiness).toBe(200);
    await expect.poll(() => send("orders")).toBeUndefined();
    expect(await stored("orders")).toBe(1);
  });
});
