import { afterEach, expect, test, vi } from "vitest";
import { Order } from "../../../../gen/gantry/v1/group_pb.js";
import type { ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import { RecordFinder } from "../../../../src/engine/shard/record-finder.js";
import { bodyOf } from "../../../support/shard-harness.js";
import { seededRandom } from "../../../support/simulated-disk.js";
import { setUp, times } from "./setting.js";

const QUEUES = 400;

afterEach(() => void vi.restoreAllMocks());

type Setting = Awaited<ReturnType<typeof setUp>>;

/** Each round puts one message in every queue, so every run is one message. */
async function sendRounds({ send }: Setting, rounds: number, padding = 0, first = 0) {
  for (let round = first; round < first + rounds; round++)
    await send(times(QUEUES, (queue) => ({ queue, body: `${queue}/${round}`.padEnd(padding) })));
}

function expectInOrder(messages: readonly ReceivedMessage[], rounds: number) {
  const byQueue = times(QUEUES, (): string[] => []);
  for (const message of messages) byQueue[message.queue]!.push(bodyOf(message).trim());
  expect(byQueue).toEqual(times(QUEUES, (queue) => times(rounds, (round) => `${queue}/${round}`)));
}

test("a backlog on disk and what follows it are delivered without a read for each queue", async () => {
  const setting = await setUp({}, { queues: QUEUES });
  const { harness, ref, describe } = setting;
  await sendRounds(setting, 6, 1000);
  await harness.restart();
  const reads = vi.spyOn(RecordFinder.prototype, "locateRuns");
  const member = await harness.pull(ref, { maxMessages: 500 });
  await harness.drain(member);
  await sendRounds(setting, 2, 0, 6);
  await harness.drain(member);
  expectInOrder(member.received, 8);
  expect(reads.mock.calls.length).toBeLessThan(QUEUES / 4);

  for (const stop of ["powerCut", "restart"] as const) {
    await harness[stop]();
    expect((await describe()).queues.map(({ offset }) => offset)).toEqual(times(QUEUES, () => 8n));
  }
});

test("queues that lie before the start of the scan, or wait for their member, get everything too", async () => {
  const setting = await setUp({ order: Order.QUEUE }, { queues: QUEUES });
  const { harness, ref } = setting;
  await sendRounds(setting, 4);
  const first = await harness.pull(ref, { maxMessages: QUEUES });
  await first.ack(first.holding.filter(({ queue }) => queue < QUEUES - 10));
  const done = first.received.filter(({ lease }) => !first.held.has(lease));
  first.leave();
  expectInOrder([...done, ...(await harness.drain(await harness.pull(ref, { maxMessages: 50 })))], 4);
});

test("a scan is given up in another topic's bytes, and at a record larger than its step", async () => {
  const setting = await setUp({}, { queues: QUEUES });
  const { harness, ref } = setting;
  const other = await harness.topic({ name: "other" });
  await sendRounds(setting, 1);
  await harness.send(other, [{ body: Buffer.alloc(600_000) }]);
  await sendRounds(setting, 4, 0, 1);
  for (let batch = 0; batch < 5; batch++)
    await harness.send(
      other,
      times(60, () => ({ body: Buffer.alloc(60_000) })),
    );
  await sendRounds(setting, 1, 0, 5);
  const steps = vi.spyOn(RecordFinder.prototype, "onward");
  expectInOrder(await harness.drain(await harness.pull(ref, { maxMessages: 500 })), 6);
  expect(steps.mock.calls.length).toBeLessThan(25);
});

test("a damaged message in the way is counted as missed, and the others are delivered", async () => {
  const setting = await setUp({ order: Order.NONE }, { queues: QUEUES });
  const { harness, ref, describe } = setting;
  await sendRounds(setting, 3);
  await harness.restart();
  await harness.stop();
  const name = (await harness.disk.list(harness.directory)).find((name) => name.endsWith(".log"))!;
  const file = await harness.disk.open(`${harness.directory}/${name}`, "durable");
  const bytes = Buffer.alloc(1024 * 1024);
  await file.read(bytes, 0);
  await file.write([Buffer.from("X")], bytes.indexOf("217/1"));
  await file.close();
  await harness.start();
  const bodies = (await harness.drain(await harness.pull(ref, { maxMessages: 500 }))).map(bodyOf);
  const missed = (await describe()).queues.reduce((sum, queue) => sum + Number(queue.missed), 0);
  expect(bodies).not.toContain("X17/1");
  expect(bodies).toEqual(expect.arrayContaining(["216/1", "217/0", "217/2", "399/2"]));
  expect(missed).toBeGreaterThan(0);
  expect(bodies.length + missed).toBe(3 * QUEUES);
});

const SEEDS = times(Number(process.env.READER_SEEDS ?? 3), (index) => index + 1);

test.each(SEEDS)("groups at their own pace get each message once, in a tight budget, seed %i", async (seed) => {
  const random = seededRandom(seed);
  const below = (limit: number) => Math.floor(random() * limit);
  const setting = await setUp({}, { queues: QUEUES }, { budgetBytes: 2 * 1024 * 1024, seed });
  const { harness, clock, topic, ref, send } = setting;
  const sent = times(QUEUES, (): string[] => []);
  const sendSome = (count: number) => {
    // Queue 0 has many runs in each step of a scan, and the others have few.
    const queues = times(count, () => (below(10) === 0 ? 0 : below(QUEUES)));
    for (const queue of queues) sent[queue]!.push(`${queue}/${sent[queue]!.length}`);
    const next = sent.map((bodies, queue) => bodies.length - queues.filter((one) => one === queue).length);
    return send(queues.map((queue) => ({ queue, body: sent[queue]![next[queue]!++]!.padEnd(2000) })));
  };
  for (let batch = 0; batch < 20; batch++) await sendSome(100);
  await harness.restart();
  const refs = [ref, await harness.group(topic, { name: "ordered", order: Order.QUEUE })];
  if (seed % 2 === 0) refs.push(await harness.group(topic, { name: "third" }));
  const members = await Promise.all(refs.map((one) => harness.pull(one, { maxMessages: 50 + below(400) })));
  for (let step = 0; step < 40; step++) {
    const action = below(5);
    if (action === 0) await sendSome(1 + below(100));
    else if (action === 1) await clock.advance(60);
    else await members[below(members.length)]!.ack();
    await clock.idle();
    expect(harness.budget.measure().usedBytes).toBeLessThan(1.3 * harness.budget.bytesMax);
  }
  const count = sent.flat().length;
  for (let round = 0; round < 200 && members.some(({ received }) => received.length < count); round++) {
    for (const member of members) await harness.drain(member);
    await clock.advance(100);
  }
  for (const member of members) {
    const byQueue = times(QUEUES, (): string[] => []);
    for (const message of member.received) byQueue[message.queue]!.push(bodyOf(message).trim());
    expect(byQueue).toEqual(sent);
    member.leave();
  }
  await clock.idle();
  expect(harness.budget.measure().usedBytes).toBe(0);
});
