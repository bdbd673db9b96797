// The mixed load of the kill tests. Each workload has a topic of its own, and all share one log.
import { setTimeout as sleep } from "node:timers/promises";
import { expect } from "vitest";
import type { OutgoingMessage, Producer } from "../../../src/client/index.js";
import { bodyOf, numberOf, PATIENCE_MS, type Recording, seededRandom, seenMessageOf, valueOf } from "./recording.js";

export interface Workload {
  /** How many steps may be under way at once. */
  lanes: number;
  /** Makes the requests for message `number`, and resolves once they have ended. */
  step(number: number): Promise<unknown>;
  /** After the last step and before the drain. */
  finish?(): Promise<void>;
  /** After the drain: what the checker does not know, and that the run really met the cases it is meant to. */
  verify(): void | Promise<void>;
}

export type StartWorkload = (recording: Recording) => Promise<Workload>;

function send(
  recording: Recording,
  producer: Producer,
  topic: string,
  number: number,
  { bytes, timeoutMs, ...message }: OutgoingMessage & { bytes?: number; timeoutMs?: number } = {},
) {
  const value = `${topic}-${number}`;
  const { orderKey, deliverAt } = message;
  const operation = recording.history.send({ topic, value, orderKey, notBeforeMs: deliverAt?.getTime() });
  return recording.settle(operation, producer.send(topic, { body: bodyOf(value, bytes), ...message }, { timeoutMs }));
}

function storedValues(recording: Recording, topic: string): string[] {
  return recording.history.finalReads.get(topic)!.messages.map(({ value }) => value);
}

export function isImpatient(value: string): boolean {
  return value.startsWith("plain-") && numberOf(value) % 10 === 0;
}

/** Bodies from a few bytes to many units. Some sends give up during a restart, and must say truly what happened. */
const plain: StartWorkload = async (recording) => {
  const topic = "plain";
  await recording.createTopic({ name: topic, queues: 4 });
  await recording.createGroup({ name: "plain-by-hand", topic });
  recording.consumeByHand("plain-by-hand", "plain-member");
  const stopReading = new AbortController();
  const followed: string[] = [];
  const following = (async () => {
    for await (const message of recording.client.read({ topic, follow: true, signal: stopReading.signal })) {
      recording.history.read(topic, seenMessageOf(message));
      followed.push(valueOf(message));
    }
  })();
  const producer = recording.client.producer();
  return {
    lanes: 24,
    step: (number) =>
      send(recording, producer, topic, number, {
        bytes: number % 211 === 0 ? 40_000 : 1 + (number % 400),
        timeoutMs: isImpatient(`${topic}-${number}`) ? 150 : undefined,
        lookupKeys: [`lookup-${number}`],
      }),
    async verify() {
      const stored = recording.history.finalReads.get(topic)!.messages;
      await expect.poll(() => followed.length).toBeGreaterThanOrEqual(stored.length);
      stopReading.abort();
      await following;
      expect(followed.toSorted()).toEqual(storedValues(recording, topic).sort());

      for (const { value, id } of stored.filter((_, index) => index % 200 === 0)) {
        for (const by of [{ id }, { lookupKey: `lookup-${numberOf(value)}` }]) {
          const found: string[] = [];
          for await (const { message } of recording.client.admin.findMessages({ topic, ...by })) {
            found.push(valueOf(message));
          }
          expect(found).toEqual([value]);
        }
      }
    },
  };
};

/** Two members in key order, whose handler fails now and then and sometimes for good, and a filtered serial group. */
const keyed: StartWorkload = async (recording) => {
  const topic = "keyed";
  const alwaysFails = (value: string) => numberOf(value) % 53 === 7;
  const even = (value: string) => numberOf(value) % 2 === 0;
  await recording.createTopic({ name: topic, queues: 3 });
  await recording.createGroup({ name: "by-key", topic, maxAttempts: 3, backoffMs: [5, 20], onDeadLetter: "continue" });
  await recording.createGroup({ name: "by-queue", topic, order: "queue", tags: ["even"], backoffMs: [1] }, even);
  for (const member of ["first", "second"]) {
    recording.consume(
      "by-key",
      member,
      (value, attempt) => alwaysFails(value) || (numberOf(value) % 11 === 0 && attempt === 1),
    );
    recording.consume("by-queue", member, (value, attempt) => numberOf(value) % 98 === 0 && attempt === 1);
  }
  const producer = recording.client.producer();
  return {
    lanes: 16,
    // Few keys and many lanes, so that several sends of one key are under way at each kill.
    step: (number) =>
      send(recording, producer, topic, number, {
        orderKey: `key-${number % 3 === 0 ? 0 : number % 20}`,
        tag: number % 2 === 0 ? "even" : "odd",
      }),
    verify() {
      const expected = storedValues(recording, topic).filter(alwaysFails);
      expect(expected).not.toEqual([]);
      expect([...recording.history.groups.get("by-key")!.deadLetters].sort()).toEqual(expected.sort());
      expect(recording.history.groups.get("by-queue")!.deadLetters).toEqual(new Set());
    },
  };
};

const PLANS = ["commit", "rollback", "commit on check-back", "rollback on check-back", "race"] as const;
const FIRST_CHECK_MS = 200;

/** In a race, the producer commits late while the check-back says rollback. */
const transactional: StartWorkload = async (recording) => {
  const topic = "transactional";
  const { history } = recording;
  const planOf = (value: string) => PLANS[numberOf(value) % PLANS.length]!;
  await recording.createTopic({ name: topic, queues: 2 });
  await recording.createGroup({ name: "transactional-by-hand", topic });
  recording.consumeByHand("transactional-by-hand", "transactional-member");
  const producer = recording.client.producer({
    transactionGroup: "checkout",
    firstCheckMs: FIRST_CHECK_MS,
    checkIntervalMs: 500,
    maxChecks: 1000,
    onError: () => undefined,
    checkTransaction(message) {
      const answer = planOf(valueOf(message)).startsWith("commit") ? "commit" : "rollback";
      history[answer](valueOf(message));
      return answer;
    },
  });
  return {
    lanes: 12,
    async step(number) {
      const value = `${topic}-${number}`;
      const orderKey = `key-${number % 7}`;
      const operation = history.send({ topic, value, orderKey, half: true });
      const transaction = await recording.settle(operation, producer.prepare(topic, { body: bodyOf(value), orderKey }));
      const plan = planOf(value);
      if (!transaction || plan.endsWith("check-back")) return;
      if (plan === "rollback") return recording.settle(history.rollback(value), transaction.rollback());
      if (plan === "race") await sleep(FIRST_CHECK_MS - 20 + (number % 61));
      return recording.settle(history.commit(value), transaction.commit());
    },
    verify() {
      const plans = new Set(storedValues(recording, topic).map(planOf));
      plans.delete("race");
      expect(plans).toEqual(new Set(["commit", "commit on check-back"]));
    },
  };
};

/** A third are cancelled, some of them just as they fall due. */
const delayed: StartWorkload = async (recording) => {
  const topic = "delayed";
  const { history } = recording;
  const random = seededRandom(7);
  await recording.createTopic({ name: topic, queues: 2 });
  await recording.createGroup({ name: "delayed-by-hand", topic });
  recording.consumeByHand("delayed-by-hand", "delayed-member");
  const producer = recording.client.producer();
  let cancellations = 0;
  return {
    lanes: 6,
    async step(number) {
      const value = `${topic}-${number}`;
      const deliverAt = new Date(Date.now() + 20 + random(number % 2 === 0 ? 60 : 4000));
      const receipt = await send(recording, producer, topic, number, { deliverAt });
      // With an offset, it was already due when it arrived.
      if (!receipt || receipt.offset !== undefined || number % 3 !== 0) return;
      await sleep(random(60));
      const operation = history.cancel(value);
      try {
        if (await producer.cancelDelayed(topic, receipt.id)) {
          cancellations++;
          return operation.succeeded();
        }
        operation.failed();
        history.alreadyEnqueued(value);
      } catch (error) {
        recording.failure(operation, error);
      }
    },
    verify() {
      expect(cancellations).toBeGreaterThan(0);
      expect(storedValues(recording, topic)).not.toEqual([]);
    },
  };
};

/** Two producers send each key at once, and old keys, from before any number of kills, are sent again. */
const idempotent: StartWorkload = async (recording) => {
  const topic = "idempotent";
  const random = seededRandom(11);
  await recording.createTopic({ name: topic, queues: 4 });
  const producers = [recording.client.producer(), recording.client.producer()] as const;
  const originals = new Map<number, number>();
  const sendOnce = async (producer: Producer, number: number) => {
    const receipt = await send(recording, producer, topic, number, { idempotencyKey: `once-${number}` });
    if (receipt) originals.set(number, (originals.get(number) ?? 0) + Number(!receipt.duplicate));
  };
  return {
    lanes: 3,
    step: (number) =>
      Promise.all([...producers.map((producer) => sendOnce(producer, number)), sendOnce(producers[0], random(number))]),
    verify() {
      expect([...originals].filter(([, count]) => count !== 1)).toEqual([]);
      expect(storedValues(recording, topic)).toHaveLength(originals.size);
    },
  };
};

/** Most of the log's bytes, soon dead: the cleaner has to carry the other topics' records forward. */
const expiring: StartWorkload = async (recording) => {
  const topic = "expiring";
  await recording.createTopic({ name: topic, queues: 2, retentionMs: 500 });
  await recording.createGroup({ name: "expiring-reader", topic, order: "none" });
  recording.consume("expiring-reader", "expiring-member");
  const producer = recording.client.producer();
  return {
    lanes: 8,
    step: (number) => send(recording, producer, topic, number, { bytes: 12_000 }),
    async finish() {
      const lowest = async () =>
        Math.min(...Object.values(await recording.client.admin.findOffsets({ topic, at: "earliest" })));
      await expect.poll(lowest, { timeout: PATIENCE_MS }).toBeGreaterThan(0);
    },
    async verify() {
      const { status } = await recording.client.admin.describeGroup({ name: "expiring-reader", topic });
      expect(status.queues.map(({ missed }) => missed)).toEqual([0, 0]);
    },
  };
};

export const WORKLOADS: StartWorkload[] = [plain, keyed, transactional, delayed, idempotent, expiring];
