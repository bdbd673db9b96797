import { expect, it } from "vitest";
import { all, gate, quiet, range } from "../client/harness.js";
import { PATIENT, ProcessCluster, SLOW } from "./process-cluster.js";

const SLOW_CALL = { timeoutMs: SLOW.timeout };

it("keeps a consumer of a pattern, waiting requests and timers by key through the kill of a leader", SLOW, async () => {
  const cluster = await ProcessCluster.start();
  const client = cluster.connect(undefined, { timeoutMs: SLOW.timeout });
  const producer = client.producer();
  const topics = range(3).map((n) => `quotes.${n}`);
  for (const name of [...topics, "timeouts"]) await client.admin.createTopic({ name, queues: 3 });
  const timers = (key: string) => range(3).map((queue) => ({ queue, lookupKeys: [key], delayMs: 3_600_000 }));
  await producer.sendBatch("timeouts", [...timers("before"), ...timers("after"), ...timers("kept")]);
  expect(await producer.cancelDelayed("timeouts", { lookupKey: "before" })).toBe(3);

  // One consumer's stream ends with the broker. The other's goes on, and loses only that broker's shards.
  const [victim, survivor] = cluster.brokers;
  const killed = gate();
  const started = [new Set<string>(), new Set<string>()];
  const answered = [new Set<string>(), new Set<string>()];
  for (const [index, broker] of [victim!, survivor!].entries()) {
    const options = { topic: "quotes.*", group: `group-${index}`, concurrency: 64, ...quiet };
    await cluster.connect(broker.address).consume(options, async (message) => {
      started[index]!.add(message.text());
      await killed.opened;
      await message.reply({ body: `${message.text()}!` });
      answered[index]!.add(message.text());
    }).ready;
  }
  const ask = (topic: string, n: number) =>
    cluster.connect(cluster.brokers[n % 3]!.address).request(topic, { body: `${topic} ${n}` }, SLOW_CALL);
  const asked = topics.flatMap((topic) => range(6).map((n) => ({ body: `${topic} ${n}`, reply: ask(topic, n) })));
  await expect.poll(() => started.map(({ size }) => size), PATIENT).toEqual([18, 18]);
  await victim!.kill();
  killed.open();
  for (const { body, reply } of asked) expect((await reply).text()).toBe(`${body}!`);

  await cluster.without(victim!);
  await client.admin.createTopic({ name: "quotes.new", queues: 3 });
  expect((await ask("quotes.new", 1)).text()).toBe("quotes.new 1!");
  await expect.poll(() => answered.map(({ size }) => size), PATIENT).toEqual([19, 19]);
  for (const topic of topics) {
    expect(await all(client.read({ topic }))).toHaveLength(6);
    for (const name of ["group-0", "group-1"]) {
      const open = async () =>
        (await client.admin.describeGroup({ topic, name })).status.queues.filter(
          ({ ready, inFlight, retrying }) => ready + inFlight + retrying > 0,
        );
      await expect.poll(open, PATIENT).toEqual([]);
    }
  }
  expect(await producer.cancelDelayed("timeouts", { lookupKey: "after" })).toBe(3);
  const pending = await all(client.admin.findMessages({ topic: "timeouts", delayed: true }));
  expect(pending.flatMap(({ message }) => message.lookupKeys)).toEqual(["kept", "kept", "kept"]);
  await victim!.start();
  await cluster.inSync();
  await cluster.stopAndVerify();
});
