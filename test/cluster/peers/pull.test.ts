import { describe, expect, it } from "vitest";
import { Routing } from "../../../gen/gantry/v1/topic_pb.js";
import { textOf } from "../../support/plain-client.js";
import { group, leasesOf, newTopic, sharedCluster } from "./harness.js";

const { at } = sharedCluster();

describe.each(["a", "the name server"])("a pull at %s", (node) => {
  it("with room for one message has one in flight in all, and takes every shard in turn", async () => {
    const client = at(node);
    const { topic, fill, count } = await newTopic(client);
    await fill(6);
    const pull = client.consumer.pull({ topic, group });
    const queues: number[] = [];
    while (queues.length < 18) {
      const [message] = await pull.take(1);
      queues.push(message.queue);
      expect(await count("inFlight")).toBe(1);
      await client.consumer.ack({ leases: [message.lease] });
    }
    expect(new Set(queues.slice(0, 6)).size).toBe(3);
  });

  it("gives its whole budget to whichever shard has messages", async () => {
    const client = at(node);
    const { topic, fill, count } = await newTopic(client);
    const pull = client.consumer.pull({ topic, group, maxMessages: 30 });
    await pull.next();
    for (const queue of [0, 1, 2, 0]) {
      await fill(40, { queues: [queue] });
      const first = await pull.take(30);
      expect(await count("inFlight")).toBe(30);
      await client.consumer.ack({ leases: leasesOf(first) });
      await client.consumer.ack({ leases: leasesOf(await pull.take(10)) });
    }
  });

  it("keeps to its bytes", async () => {
    const client = at(node);
    const { topic, fill, count } = await newTopic(client);
    await fill(2, { bytes: 2000 });
    const pull = client.consumer.pull({ topic, group, maxMessages: 100, maxBytes: 1000 });
    for (let step = 0; step < 6; step++) {
      const leases = leasesOf(await pull.take(1));
      expect(await count("inFlight")).toBe(1);
      await client.consumer.ack({ leases });
    }
  });

  it("with a large budget gets its messages in large batches, each queue in order", async () => {
    const client = at(node);
    const { topic, fill } = await newTopic(client);
    await fill(3000);
    const pull = client.consumer.pull({ topic, group, maxMessages: 3000 });
    const next = [0n, 0n, 0n];
    let responses = 0;
    for (let received = 0; received < 9000; responses++) {
      const { messages } = await pull.until((response) => response.messages.length);
      expect(messages.filter(({ queue, offset }) => offset !== next[queue]++)).toEqual([]);
      received += messages.length;
      await client.consumer.ack({ leases: leasesOf(messages) });
    }
    expect(responses).toBeLessThan(90);
  });
});

it("members at different nodes share the messages, and keep each key in sequence", async () => {
  const clients = ["a", "b", "the name server"].map(at);
  const { topic, count } = await newTopic(clients[0]);
  const pulls = clients.map(({ consumer }) => consumer.pull({ topic, group, maxMessages: 4 }));
  for (const pull of pulls) await pull.next();
  const messages = Array.from({ length: 120 }, (_, n) => ({ orderKey: `k${n % 20}`, body: Buffer.from(`${n}`) }));
  await clients[0].producer.send({ topic, messages });
  const seen: number[] = [];
  const members = new Set<number>();
  await new Promise<void>((done, fail) => {
    const work = async (member: number) => {
      for (;;) {
        const taken = (await pulls[member].until((response) => response.messages.length)).messages;
        seen.push(...taken.map((message) => Number(textOf(message))));
        members.add(member);
        await clients[(member + 1) % 3].consumer.ack({ leases: leasesOf(taken) });
        if (seen.length >= 120) done();
      }
    };
    for (const member of [0, 1, 2]) work(member).catch(fail);
  });
  await expect.poll(() => count("inFlight")).toBe(0);
  expect(members.size).toBe(3);
  for (let key = 0; key < 20; key++)
    expect(seen.filter((n) => n % 20 === key)).toEqual([0, 1, 2, 3, 4, 5].map((round) => key + 20 * round));
});

it("a client that does not read is leased far less than it allows, and its Read stays where it is", async () => {
  const client = at("the name server");
  const { topic, fill, count } = await newTopic(client, { queues: 1, routing: Routing.SINGLE, broker: "a" });
  for (let batch = 0; batch < 8; batch++) await fill(40, { queues: [0], bytes: 100_000 });
  const read = client.consumer.read({ topic });
  const pull = at("the name server").consumer.pull({ topic, group, maxMessages: 1000, maxBytes: 64 * 1024 * 1024 });
  await pull.take(1);
  await read.take(1);
  // A second read passes through the same line to its end, so the first had the time to do the same.
  expect(await at("the name server").consumer.read({ topic }).take(320)).toHaveLength(320);
  expect(await count("inFlight")).toBeLessThan(300);
  expect(await pull.take(319)).toHaveLength(319);
  await client.admin.purgeTopic({ topic });
  expect((await read.rest()).flatMap(({ gaps }) => gaps)).toMatchObject([{ error: { code: "OFFSET_OUT_OF_RANGE" } }]);
});
