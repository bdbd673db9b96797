// The load of atomic steps, for the kill, failover and chaos tests. The last release cannot run it.
import { setTimeout as sleep } from "node:timers/promises";
import { expect } from "vitest";
import type { Transaction } from "../../../src/client/index.js";
import { bodyOf, numberOf, PATIENCE_MS, valueOf } from "./recording.js";
import type { StartWorkload } from "./workloads.js";

const PATIENT = { timeout: PATIENCE_MS };
const DELAY_MS = 50;

/** A time and not a delay, which would count from the clock of a broker that a fault may have put back. */
const soon = () => new Date(Date.now() + DELAY_MS);

/** Two stages with two members each. Their order keys change on the way, so messages cross shards. */
const pipeline: StartWorkload = async (recording) => {
  const { history, client } = recording;
  const stages = [
    { group: "pipe-first", topic: "pipe-in", to: "pipe-mid" },
    { group: "pipe-second", topic: "pipe-mid", to: "pipe-out" },
  ];
  for (const name of ["pipe-in", "pipe-mid", "pipe-out", "pipe-side"]) await recording.createTopic({ name, queues: 3 });
  let attempts = 0;
  for (const { group, topic, to } of stages) {
    await recording.createGroup({ name: group, topic, maxAttempts: 1000, backoffMs: [5] });
    for (const member of ["first", "second"]) {
      recording.consume(group, member, (value, attempt, message, lease) => {
        const emit = (topic: string, more: { orderKey?: string; deliverAt?: Date; idempotencyKey?: string }) => {
          const emitted = `${topic}-${attempts++}`;
          const notBeforeMs = more.deliverAt?.getTime();
          history.emit(lease, { topic, value: emitted, orderKey: more.orderKey, notBeforeMs });
          message.emit(topic, { body: bodyOf(emitted), ...more });
        };
        emit(to, { orderKey: `${message.orderKey}+`, idempotencyKey: numberOf(value) % 9 === 0 ? value : undefined });
        if (numberOf(value) % 4 === 0) emit("pipe-side", numberOf(value) % 8 === 0 ? { deliverAt: soon() } : {});
        return numberOf(value) % 13 === 0 && attempt === 1;
      });
    }
  }
  const producer = client.producer();
  return {
    lanes: 4,
    step(number) {
      const [topic, value, orderKey] = ["pipe-in", `pipe-in-${number}`, `key-${number % 9}`];
      const operation = history.send({ topic, value, orderKey });
      return recording.settle(operation, producer.send(topic, { body: bodyOf(value), orderKey }));
    },
    async finish() {
      for (const { group, topic } of stages) {
        await recording.drainGroup(group);
        const waiting = async () => (await client.admin.describeGroup({ name: group, topic })).status.outbox;
        await expect.poll(waiting, PATIENT).toBe(0);
      }
    },
    verify() {
      const countOf = (topic: string) => history.finalReads.get(topic)!.messages.length;
      expect(countOf("pipe-out")).toBe(countOf("pipe-in"));
      expect(countOf("pipe-side")).toBeGreaterThan(0);
    },
  };
};

const PLANS = ["commit", "rollback", "commit on check-back", "rollback on check-back"] as const;

/** Each transaction has messages for two topics and several shards. Now the first is delayed, and now another. */
const several: StartWorkload = async (recording) => {
  const { history, client } = recording;
  const planOf = (value: string) => PLANS[numberOf(value) % PLANS.length]!;
  for (const name of ["several", "several-more"]) await recording.createTopic({ name, queues: 3 });
  const producer = client.producer({
    transactionGroup: "several",
    firstCheckMs: 200,
    checkIntervalMs: 500,
    maxChecks: 1000,
    onError: () => undefined,
    checkTransaction(message) {
      const answer = planOf(valueOf(message)).startsWith("commit") ? "commit" : "rollback";
      history[answer](valueOf(message));
      return answer;
    },
  });
  const checkedBack: { value: string; transaction: Transaction }[] = [];
  return {
    lanes: 4,
    async step(number) {
      const value = `several-${number}`;
      const messages = [value, `several-a-${number}`, `several-b-${number}`].map((own, index) => ({
        topic: index === 0 ? "several" : "several-more",
        value: own,
        orderKey: `key-${(number + index) % 7}`,
        deliverAt: number % 3 === index ? soon() : undefined,
      }));
      const [operation] = messages.map(({ deliverAt, ...send }, index) =>
        history.send({
          ...send,
          notBeforeMs: deliverAt?.getTime(),
          ...(index === 0 ? { half: true } : { transaction: value }),
        }),
      );
      const prepared = producer.prepareAll(messages.map(({ value: own, ...rest }) => ({ ...rest, body: bodyOf(own) })));
      const transaction = await recording.settle(operation!, prepared);
      const plan = planOf(value);
      if (transaction && plan === "commit on check-back") checkedBack.push({ value, transaction });
      if (!transaction || plan.endsWith("check-back")) return;
      if (plan === "rollback") return recording.settle(history.rollback(value), transaction.rollback());
      return recording.settle(history.commit(value), transaction.commit());
    },
    async finish() {
      while ((await client.admin.describeTopic("several")).status.undecided > 0) await sleep(50);
      // A repeated commit waits until every message is on its shard.
      await Promise.all(
        checkedBack.map(({ value, transaction }) => recording.settle(history.commit(value), transaction.commit())),
      );
    },
    verify() {
      const plans = history.finalReads.get("several-more")!.messages.map(({ value }) => planOf(value));
      expect(new Set(plans)).toEqual(new Set(["commit", "commit on check-back"]));
    },
  };
};

export const ATOMIC_WORKLOADS: StartWorkload[] = [pipeline, several];
