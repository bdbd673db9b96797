// What every official client must be able to do. Each scenario has a topic of its own.
import { expect } from "vitest";
import type { Client } from "../../../src/client/index.js";
import { type ClientOptions, type RemoteClient, type Seen, until } from "./driver.js";

export interface Stage {
  readonly topic: string;
  readonly gantry: Client;
  open(kind: "producer" | "simple" | "push", options?: Partial<ClientOptions>): Promise<RemoteClient>;
}

const bodies = (messages: Seen[]) => messages.map(({ body }) => body);

async function stored({ gantry, topic }: Stage) {
  const messages = [];
  for await (const message of gantry.read({ topic })) messages.push(message);
  return messages;
}

const storedBodies = async (stage: Stage) => (await stored(stage)).map((message) => message.text()).sort();

/** Waits until the group has nothing left to do. */
export function drained(gantry: Client, topic: string, group = "workers") {
  return until(async () => {
    const { queues } = (await gantry.admin.describeGroup({ topic, name: group })).status;
    expect(queues.filter(({ ready, inFlight, retrying }) => ready + inFlight + retrying > 0)).toEqual([]);
  });
}

export const SCENARIOS: Record<string, (stage: Stage) => Promise<void>> = {
  async "sends a message that comes back whole, also through Gantry's SDK and by its id"(stage) {
    const { topic, gantry, open } = stage;
    const [producer, consumer] = await Promise.all([open("producer"), open("simple")]);
    const fields = { tag: "paid", keys: ["invoice-81"], properties: { region: "zürich" } };
    const { id } = await producer.send("größe 🙂", fields);
    expect(await consumer.take(1)).toEqual([{ ...fields, id, topic, body: "größe 🙂", group: "", attempt: 1 }]);
    await drained(gantry, topic);

    const [native] = await stored(stage);
    expect(native!.text()).toBe("größe 🙂");
    expect(native).toMatchObject({ tag: "paid", lookupKeys: ["invoice-81"], idempotencyKey: id });
    expect(native!.properties).toEqual(fields.properties);
    const found = [];
    for await (const { message } of gantry.admin.findMessages({ topic, id })) found.push(message.id);
    expect(found).toEqual([native!.id]);
    await Promise.all([producer.close(), consumer.close()]);
  },

  async "receives what Gantry's SDK sent"({ topic, gantry, open }) {
    const message = { body: "native", tag: "t", orderKey: "k", lookupKeys: ["l"], properties: { a: "b" } };
    const { id } = await gantry.producer().send(topic, { ...message, idempotencyKey: "not-its-id" });
    expect(await (await open("simple")).take(1)).toEqual([
      { id, topic, body: "native", tag: "t", group: "k", keys: ["l"], properties: { a: "b" }, attempt: 1 },
    ]);
  },

  async "moves a body of the largest size"({ open }) {
    const [producer, consumer] = await Promise.all([open("producer"), open("simple")]);
    await producer.send("x".repeat(4_000_000));
    expect((await consumer.take(1))[0]!.body.length).toBe(4_000_000);
    await expect(producer.send("x".repeat(4_000_001))).rejects.toThrow(/size|large|limit/i);
  },

  async "keeps each message group in order through a failed attempt"({ topic, gantry, open }) {
    const [producer, consumer] = await Promise.all([open("producer"), open("push")]);
    for (const step of [1, 2, 3, 4]) {
      await producer.send(`a${step}`, { group: "a", properties: { failures: step === 2 ? "1" : "0" } });
      await producer.send(`b${step}`, { group: "b" });
    }
    await until(() => expect(consumer.seen).toHaveLength(9));
    const of = (key: string) => bodies(consumer.seen.filter(({ group }) => group === key));
    expect([of("a"), of("b")]).toEqual([
      ["a1", "a2", "a2", "a3", "a4"],
      ["b1", "b2", "b3", "b4"],
    ]);
    await drained(gantry, topic);
    await consumer.close();
  },

  async "gives a simple consumer a message group in order"({ open }) {
    const [producer, consumer] = await Promise.all([open("producer"), open("simple")]);
    for (const body of ["1", "2", "3"]) await producer.send(body, { group: "a" });
    expect(bodies(await consumer.take(3))).toEqual(["1", "2", "3"]);
  },

  async "delays a message, and recalls another"(stage) {
    const [producer, consumer] = await Promise.all([stage.open("producer"), stage.open("simple")]);
    const dueAtMs = (Math.ceil(Date.now() / 1000) + 2) * 1000;
    const soon = await producer.send("soon", { deliverAtMs: dueAtMs });
    const later = await producer.send("later", { deliverAtMs: dueAtMs + 3_600_000 });
    const delayed = async () => (await stage.gantry.admin.describeTopic(stage.topic)).status.delayed;
    expect(await consumer.take(1)).toMatchObject([{ id: soon.id }]);
    expect(Date.now()).toBeGreaterThanOrEqual(dueAtMs);
    expect(await delayed()).toBe(1);
    expect(await producer.recall(later.recallHandle)).toBe(later.id);
    expect(await delayed()).toBe(0);
    await expect(producer.recall(soon.recallHandle)).rejects.toThrow(/too late/);
  },

  async "commits and rolls back"(stage) {
    const producer = await stage.open("producer");
    const kept = await producer.send("kept", { transaction: true, properties: { outcome: "commit" } });
    await producer.commit(kept);
    await producer.rollback(await producer.send("dropped", { transaction: true }));
    expect(await storedBodies(stage)).toEqual(["kept"]);
    for await (const open of stage.gantry.admin.listTransactions({ topic: stage.topic })) expect.fail(open.id);
  },

  async "answers check-backs"(stage) {
    const { gantry, topic, open } = stage;
    const producer = await open("producer");
    const kept = await producer.send("kept", { transaction: true, properties: { outcome: "commit" } });
    const dropped = await producer.send("dropped", { transaction: true });
    await until(async () => {
      for await (const open of gantry.admin.listTransactions({ topic })) expect.fail(open.id);
    });
    expect(producer.seen.map(({ id }) => id).sort()).toEqual([kept.id, dropped.id].sort());
    expect(await storedBodies(stage)).toEqual(["kept"]);
  },

  async "keeps namespaces apart"({ topic, open }) {
    const tenant = async (namespace: string) => {
      const [producer, consumer] = await Promise.all([open("producer", { namespace }), open("simple", { namespace })]);
      await producer.send(`sent by ${namespace}`);
      const half = await producer.send(`checked by ${namespace}`, {
        transaction: true,
        properties: { outcome: "commit" },
      });
      const taken = await consumer.take(2);
      expect(bodies(taken).sort()).toEqual([`checked by ${namespace}`, `sent by ${namespace}`]);
      expect([...taken, ...producer.seen].map((message) => message.topic)).toEqual([topic, topic, topic]);
      expect(producer.seen.map(({ id }) => id)).toEqual([half.id]);
    };
    await Promise.all(["shop", "bank"].map(tenant));
  },

  async "filters by tags and by SQL"({ topic, gantry, open }) {
    const [producer, tagged, queried] = await Promise.all([
      open("producer"),
      open("simple", { group: "tagged", filter: "paid || sent" }),
      open("push", { group: "queried", filter: "amount > 100 AND TAGS <> 'sent'", sql: true }),
    ]);
    for (const [tag, amount] of Object.entries({ placed: "500", paid: "5", sent: "500", lost: "5" })) {
      await producer.send(tag, { tag, properties: { amount } });
    }
    expect(bodies(await tagged.take(2)).sort()).toEqual(["paid", "sent"]);
    await Promise.all([drained(gantry, topic, "tagged"), drained(gantry, topic, "queried")]);
    await until(() => expect(bodies(queried.seen)).toEqual(["placed"]));
    const other = await open("simple", { group: "tagged", filter: "lost" });
    await expect(other.receive()).rejects.toThrow(/GROUP_MISMATCH.*gantry group update/);
  },

  async "brings a message back when its invisible time ends, or is changed"({ topic, gantry, open }) {
    await gantry.admin.createGroup({ topic, name: "workers", backoffMs: [3_600_000] });
    const [producer, consumer] = await Promise.all([open("producer"), open("simple")]);
    const { id } = await producer.send("again");
    expect(await consumer.next(1)).toMatchObject({ id, attempt: 1 });
    const second = await consumer.next(600);
    expect(second).toMatchObject({ id, attempt: 2 });
    expect(await consumer.receive()).toEqual([]);
    await consumer.changeInvisible(second, 1);
    const third = await consumer.next(600);
    expect(third).toMatchObject({ id, attempt: 3 });
    await consumer.changeInvisible(third, 700);
    await consumer.ack(third);
    await drained(gantry, topic);
  },

  async "retries, and then makes a dead letter that can be redriven by its id"({ topic, gantry, open }) {
    await gantry.admin.createGroup({ topic, name: "workers", maxAttempts: 3, backoffMs: [50] });
    const [producer, consumer] = await Promise.all([open("producer"), open("push")]);
    const { id } = await producer.send("poison", { properties: { failures: "99" } });
    await until(async () => {
      const letters = [];
      for await (const letter of gantry.admin.listDeadLetters({ topic, group: "workers" })) letters.push(letter);
      expect(letters).toMatchObject([{ attempts: 3, message: { idempotencyKey: id } }]);
    });
    await until(() => expect(consumer.seen.map(({ attempt }) => attempt)).toEqual([1, 2, 3]));
    await gantry.admin.redriveDeadLetters({ topic, group: "workers", id });
    await until(() => expect(consumer.seen[3]).toMatchObject({ id }));
  },

  async "is told why a name is refused"({ topic, gantry, open }) {
    await gantry.admin.createTopic({ name: topic });
    const consumer = await open("simple", { group: "per%cent" });
    await expect(consumer.receive()).rejects.toThrow(/not a valid group name/);
  },
};
