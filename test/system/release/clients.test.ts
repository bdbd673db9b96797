// The release's SDK and command against today's server. upgrade.test.ts has that SDK under load.
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { SLOW } from "../../cluster/process-cluster.js";
import { ServeProcess } from "../../support/gantry-process.js";
import { RELEASE_COMMAND, releaseSdk } from "../../support/release.js";

let server: ServeProcess;
beforeAll(async () => void (server = await ServeProcess.start()));
afterAll(() => server.dispose());

async function gantry(words: string, input = ""): Promise<string> {
  const { code, stdout, stderr } = await server.run(words.split(" "), { command: RELEASE_COMMAND, input });
  expect(code, `gantry ${words}: ${stderr}`).toBe(0);
  return stdout;
}

async function all<Item>(items: AsyncIterable<Item>): Promise<Item[]> {
  const list: Item[] = [];
  for await (const item of items) list.push(item);
  return list;
}

it("serves the release's command", SLOW, async () => {
  await gantry("topic create orders --queues 2 --retention 7d");
  await gantry("group create billing --topic orders --max-attempts 5 --backoff 1s,10s");
  const { id } = JSON.parse(await gantry("send orders placed -k order-17 --lookup-key invoice-81 --json"));
  await gantry("send orders -k order-17", "paid\nshipped\n");
  expect(await gantry("consume orders --group billing --count 3")).toBe("placed\npaid\nshipped\n");
  expect(await gantry(`find orders --id ${id}`)).toMatch(/placed[^]*billing.*acknowledged/);
  expect(await gantry("group describe billing")).toContain("orders");
  await gantry("group seek billing --to earliest --yes");
  expect(await gantry("consume orders --group billing --count 1")).toBe("placed\n");

  const delayed = JSON.parse(await gantry("send orders later --delay 30m --json"));
  await gantry(`cancel orders ${delayed.id} --yes`);
  const half = JSON.parse(await gantry("send orders refunded -k order-17 --transaction-group checkout --json"));
  expect(await gantry("transaction list")).toContain(half.id);
  await gantry(`transaction commit ${half.id}`);
  expect(await gantry("consume orders --from earliest")).toBe("placed\npaid\nshipped\nrefunded\n");

  await gantry("topic update orders --retention forever");
  expect(await gantry("cluster status")).toMatch(/main .* live/);
  await gantry("topic delete orders --yes");
});

it("serves the release's SDK", async () => {
  const { connect, GiveUpError } = await releaseSdk();
  const client = connect(server.address);
  onTestFinished(() => client.close({ timeoutMs: 0 }));
  const { admin } = client;
  const [topic, group] = ["payments", "ledger"];
  const producer = client.producer({ transactionGroup: "checkout" });
  const first = await producer.send(topic, { body: "good", tag: "card", idempotencyKey: "once" });
  expect(await producer.send(topic, { body: "good", idempotencyKey: "once" })).toEqual({ ...first, duplicate: true });
  await producer.transaction(topic, { body: "bad", tag: "card", orderKey: "k" }, () => undefined);
  await producer.send(topic, { body: "other", tag: "cash" });

  await client.consume({ topic, group, tags: ["card"], limit: 2, onError: () => undefined }, (message) => {
    if (message.text() === "bad") throw new GiveUpError("no such card");
  }).closed;
  expect(await all(admin.listDeadLetters({ topic, group }))).toMatchObject([{ error: "no such card", blocking: true }]);
  expect(await admin.redriveDeadLetters({ topic, group, all: true })).toMatchObject({ redriven: 1 });
  for await (const message of client.messages({ topic, group, limit: 1 })) await message.nack({ delayMs: 60_000 });
  expect(await admin.skipMessages({ topic, group, all: true })).toEqual({ skipped: 1 });
  // Whatever today's server says of a message, the release has a word for it.
  for (const { id } of await all(client.read({ topic }))) {
    const [found] = await all(admin.findMessages({ topic, id }));
    expect(found!.standings).toMatchObject([{ group, state: expect.any(String) }]);
  }

  expect(await admin.updateGroup({ topic, name: group, maxAttempts: 3 })).toMatchObject({ tags: ["card"] });
  expect(await admin.pauseGroup({ topic, name: group })).toMatchObject({ paused: true, maxAttempts: 3 });
  for (const member of ["named", undefined]) {
    const heard: string[] = [];
    const options = {
      topic,
      group: `all-${member}`,
      mode: "broadcast",
      member,
      tags: ["late"],
      from: "latest",
    } as const;
    const consumer = client.consume({ ...options, limit: 1 }, (message) => void heard.push(message.text()));
    await consumer.ready;
    await producer.send(topic, { body: `for ${member}`, tag: "late" });
    await consumer.closed;
    expect(heard).toEqual([`for ${member}`]);
  }
  expect(await admin.purgeTopic(topic)).toEqual({ purged: 5 });
  await expect(admin.describeTopic("absent")).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });
});
