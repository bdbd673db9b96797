import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { connect } from "../../src/client/index.js";
import { ServeProcess } from "../support/gantry-process.js";
import { describeWith } from "../support/outside-programs.js";
import { body, readAll, useFolders } from "./harness.js";

const folder = useFolders();

/** A server with the default segment size, on a disk that is no larger than one segment. */
async function onSmallDisk(args: string[] = []) {
  const mount = folder();
  execFileSync("mount", ["-t", "tmpfs", "-o", "size=16m", "tmpfs", mount]);
  onTestFinished(() => void execFileSync("umount", [mount]));
  const server = await ServeProcess.start({ data: join(mount, "data"), args });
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
  const hog = join(mount, "hog");
  const fillUp = () => expect(() => fs.appendFileSync(hog, Buffer.alloc(16 * 2 ** 20))).toThrow(/ENOSPC/);
  return { server, client, send, stored, refusal, consumeAll, hog, fillUp };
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
    const { server, client, send, stored, refusal, consumeAll, hog, fillUp } = await onSmallDisk();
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
    fs.rmSync(hog);
    await expect.poll(() => send("other")).toBeUndefined();
  });
});
