// The outbox on one real shard, which here sends to itself: messages with idempotency keys always go that way.
import { expect, it, onTestFinished } from "vitest";
import { GantryError } from "../../../src/common/model/errors.js";
import { LIMITS } from "../../../src/common/model/limits.js";
import type { SendToShard } from "../../../src/common/model/shard-api.js";
import { estimateSnapshotBytes } from "../../../src/engine/state/snapshot-size.js";
import { bodyOf, emittedBatches, type MessageInit, ShardHarness, spansOf } from "../../support/shard-harness.js";
import { damage } from "./helpers.js";
import { recoveredState } from "./inspect.js";

const DOWN: SendToShard = () => Promise.reject(new GantryError("UNAVAILABLE", "It is down.", { retryable: true }));

async function setUp() {
  const harness = await ShardHarness.open({ segmentBytes: 64 * 1024 });
  onTestFinished(() => harness.close());
  const ref = await harness.group(await harness.topic({ name: "inputs" }));
  // With no window, only the batch's number tells a resend.
  const out = await harness.topic({ name: "outputs", idempotencyWindowMs: 0n });
  const usual = harness.sendTo;
  return {
    harness,
    ref,
    out,
    usual,
    /** Sends an input, and acknowledges it with these messages. */
    async emit(...messages: MessageInit[]) {
      await harness.send(ref.topic, ["input"]);
      const member = await harness.pull(ref);
      const { lease } = member.holding[0]!;
      const emitted = emittedBatches(messages.map((message) => ({ lease, topic: out, message })));
      const answer = harness.shard.ackAndSend(spansOf([{ lease }]), emitted).catch((error: GantryError) => error);
      await harness.clock.advance(2100);
      member.leave();
      return answer;
    },
    stored: async () => (await harness.read(out)).map(bodyOf),
    waiting: async () => Number((await harness.shard.describeGroup(ref)).outbox),
  };
}

const viaOutbox = (body: string) => ({ body, idempotencyKey: body });

it("keeps its messages, in order, through a snapshot, a power cut and the cleaning of their segments", async () => {
  const { harness, usual, emit, stored, waiting } = await setUp();
  harness.sendTo = DOWN;
  expect(await emit(viaOutbox("a"))).toEqual([]);
  await harness.restart();
  await emit({ body: "b" });
  await harness.powerCut();
  const bulk = await harness.topic({ name: "bulk", maxAgeMs: 100n });
  for (let round = 0; round < 12; round++) {
    await harness.send(bulk, ["x".repeat(40_000)]);
    await harness.clock.advance(1000);
  }
  const files = await harness.disk.list(harness.directory);
  expect(JSON.stringify(files)).not.toMatch(/"0+\.log/);
  expect([await stored(), await waiting()]).toEqual([[], 2]);
  harness.sendTo = usual;
  await harness.clock.advance(1000);
  expect([await stored(), await waiting()]).toEqual([["a", "b"], 0]);
});

it("stores a batch once when its answer was lost, however much later it is sent again", async () => {
  const { harness, ref, usual, emit, stored, waiting } = await setUp();
  harness.sendTo = (id, batch) => usual(id, batch).then(() => DOWN(id, batch));
  await emit(viaOutbox("a"));
  expect([await stored(), await waiting()]).toEqual([["a"], 1]);
  await harness.stop();
  harness.clock.stepWall(LIMITS.outcomeMs);
  harness.sendTo = DOWN;
  await harness.start();
  // This makes the shard forget the clients that have been quiet.
  await harness.send(ref.topic, ["input"], { sequence: { producer: Buffer.alloc(16), number: 1n, firstPending: 1n } });
  harness.sendTo = usual;
  await harness.clock.advance(1000);
  expect([await stored(), await waiting()]).toEqual([["a"], 0]);
});

it("acknowledges nothing while it is full", async () => {
  const { harness, usual, emit, stored } = await setUp();
  const { outboxBytes } = LIMITS;
  Object.assign(LIMITS, { outboxBytes: 1 });
  onTestFinished(() => void Object.assign(LIMITS, { outboxBytes }));
  harness.sendTo = DOWN;
  await emit(viaOutbox("a"));
  expect(await emit(viaOutbox("b"))).toMatchObject({ code: "BROKER_BUSY", outcomeUnknown: false });
  harness.sendTo = usual;
  await harness.clock.advance(1000);
  expect(await stored()).toEqual(["a"]);
});

it("gives up no intact batch because the shard that it is for reports damage", async () => {
  const { harness, usual, emit, stored } = await setUp();
  harness.sendTo = () => Promise.reject(new GantryError("DATA_DAMAGED", "Its log is damaged."));
  await emit(viaOutbox("a"));
  await harness.clock.advance(70_000);
  harness.sendTo = usual;
  await harness.clock.advance(1000);
  expect(await stored()).toEqual(["a"]);
});

it("keeps a damaged batch and its segment for a repair, however long its lane had waited before", async () => {
  const { harness, ref, usual, emit, stored } = await setUp();
  const bulk = await harness.topic({ name: "bulk" });
  harness.sendTo = DOWN;
  await emit(viaOutbox("precious"));
  for (let round = 0; round < 4; round++) await harness.send(bulk, ["x".repeat(40_000)]);
  await harness.clock.advance(70_000);
  await harness.restart();
  await harness.clock.advance(70_000);
  const { simulated } = harness;
  const intact = new Map(simulated.paths().map((path) => [path, Buffer.from(simulated.getFile(path))]));
  const path = damage(simulated, "precious");
  for (const { id } of [bulk, ref.topic]) await harness.shard.dropTopic(id);
  await harness.clock.advance(10_000);
  expect(simulated.paths()).toContain(path);
  await harness.stop();
  simulated.setFile(path, intact.get(path)!);
  harness.sendTo = usual;
  await harness.start();
  await harness.clock.advance(1000);
  expect(await stored()).toEqual(["precious"]);
});

it("counts towards the room that the disk keeps for a snapshot", async () => {
  const { harness, emit } = await setUp();
  harness.sendTo = DOWN;
  for (let number = 0; number < 40; number++) await emit(viaOutbox(String(number)));
  const state = await recoveredState(harness.simulated);
  expect(state.outbox.size).toBe(40);
  expect(estimateSnapshotBytes(state)).toBeGreaterThan(Buffer.concat([...state.save().values()]).length);
});
