import { expect, it } from "vitest";
import { seededRandom } from "../../support/simulated-disk.js";
import { group, LATEST, start, temporaryDirectory, topic } from "./harness.js";

const EXPECTED = ["TOPIC_NOT_FOUND", "GROUP_NOT_FOUND", "NOT_LEADER", "INVALID_ARGUMENT", "TOPIC_EXISTS"];

it.each([1, 2, 3])("racing uses, changes and deletions leave what a restart finds, seed %i", async (seed) => {
  const data = await temporaryDirectory();
  const problems: unknown[] = [];
  const note = (...entry) => void problems.push(entry);
  const logger = { debug() {}, info() {}, warn: note, error: note };
  const { server, producer, consumer, admin } = await start({ data, logger });
  const random = seededRandom(seed);
  const calls = [
    () => producer.send({ topic, messages: [{}, {}] }),
    () => consumer.read({ topic }).rest(),
    async () => {
      const pull = consumer.pull({ topic, group });
      await pull.next().finally(() => pull.cancel());
    },
    () => admin.createTopic({ topic: { name: topic, queues: 1 } }),
    () => admin.updateTopic({ topic: { name: topic, queues: 1 + Math.floor(random() * 12) } }),
    // Cancelled pulls cost attempts, and a dead letter is logged as a warning.
    () => admin.updateGroup({ group: { topic, name: group, maxAttempts: 1000 + Math.floor(random() * 9) } }),
    () => admin.seekGroup({ topic, group, to: LATEST }),
    () => admin.describeGroup({ topic, group }),
    () => admin.deleteGroup({ topic, group }),
    () => admin.deleteTopic({ topic }),
  ];
  const caller = async () => {
    for (let step = 0; step < 40; step++) {
      await calls[Math.floor(random() * calls.length)]().catch((error) => EXPECTED.includes(error.code) || note(error));
    }
  };
  await Promise.all(Array.from({ length: 8 }, caller));

  await admin.createGroup({ group: { topic, name: group } });
  const stateOf = (client) => Promise.all([client.describeTopic({ topic }), client.listGroups()]);
  const before = await stateOf(admin);
  await server.close();
  expect(await stateOf((await start({ data, logger })).admin)).toEqual(before);
  expect(problems).toEqual([]);
});

it("a group that began at the latest message misses nothing sent while its topic spreads to another shard", async () => {
  const { producer, admin, count } = await start();
  await admin.createTopic({ topic: { name: topic, queues: 1 } });
  await admin.createGroup({ group: { topic, name: group, start: LATEST } });
  const stream = producer.sendStream();
  let spread = false;
  const update = admin.updateTopic({ topic: { name: topic, queues: 2 } }).then(() => (spread = true));
  const offsets: bigint[] = [];
  let sent = 0;
  while (!spread) {
    for (let burst = 0; burst < 20; burst++, sent++) stream.write({ topic, messages: [{ queue: 0 }, {}, {}] });
    while (offsets.length < sent) offsets.push((await stream.next()).results[0].offset!);
  }
  await update;
  expect(offsets).toEqual(offsets.toSorted((a, b) => Number(a - b)));
  expect(await count("ready")).toBe(3 * sent);
});
