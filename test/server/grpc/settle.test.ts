import { fromBinary } from "@bufbuild/protobuf";
import { BinaryReader } from "@bufbuild/protobuf/wire";
import { expect, it, onTestFinished, vi } from "vitest";
import type { SettlementResult } from "../../../gen/gantry/v1/consumer_pb.js";
import { Order } from "../../../gen/gantry/v1/group_pb.js";
import { MessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import { Backoff } from "../../../src/client/connection/retry.js";
import { SharedSettleStream } from "../../../src/client/consumer/settling/settle-stream.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { group, start, topic } from "./harness.js";

it("a pull that asks for runs gets the bodies, ids and offsets that were sent, with leases that settle them", async () => {
  const { consumer, producer, count } = await start();
  const bodies = [10, 20_000, 0, 3_000_000, 9000, 5].map((size, index) => Buffer.alloc(size, index));
  const { results } = await producer.send({ topic, messages: bodies.map((body) => ({ body, queue: 1 })) });
  const pull = consumer.pull({ topic, group, maxMessages: 100, wantsRuns: true });
  const hex = (value: number | bigint, digits: number) => value.toString(16).padStart(digits, "0");
  for (let seen = 0; seen < bodies.length;) {
    const { member, shard, runs, messages } = await pull.next();
    expect(messages).toEqual([]);
    for (const run of runs) {
      const reader = new BinaryReader(run.messages);
      for (let index = 0n; index < run.count; index++, seen++) {
        expect(bodies[seen]!.equals(fromBinary(MessageSchema, reader.bytes()).body)).toBe(true);
        const id = hex(shard, 4) + hex(run.epoch, 8) + hex(run.firstSerial + index, 12);
        expect(results[seen]).toMatchObject({ id, queue: run.queue, offset: run.firstOffset + index });
      }
      const ranges = [{ first: `${member}:${run.firstLease}`, count: run.count }];
      expect((await consumer.ack({ ranges })).stale).toEqual([]);
    }
  }
  expect([await count("ready"), await count("inFlight")]).toEqual([0, 0]);
});

it("Settle serves several groups in the order sent, goes on after a refusal, and answers all before it ends", async () => {
  const { consumer, fill, count } = await start();
  await fill(1, 2);
  const [a, b] = await consumer.pull({ topic, group, maxMessages: 2 }).take(2);
  const [other] = await consumer.pull({ topic, group: "other" }).take(1);
  const stream = consumer.settle();
  stream.write({
    settlements: [
      { id: 1n, action: { case: "extend", value: { leases: [a.lease] } } },
      { id: 2n, action: { case: "ack", value: { leases: [a.lease] } } },
      { id: 3n, action: { case: "ack", value: { leases: ["nonsense"] } } },
      { id: 4n },
      { id: 5n, action: { case: "release", value: { leases: [a.lease] } } },
    ],
  });
  stream.write({
    settlements: [
      { id: 6n, action: { case: "nack", value: { leases: [b.lease], delayMs: 3_600_000n } } },
      { id: 7n, action: { case: "nack", value: { leases: [other.lease], giveUp: true } } },
    ],
  });
  stream.write({});
  stream.end();
  const results = (await stream.rest()).flatMap((response) => response.results).sort((x, y) => Number(x.id - y.id));
  const summary = ({ error, stale }: SettlementResult) => error?.code ?? stale.map(({ first }) => first).join();
  expect(results.map(summary)).toEqual(["", "", "INVALID_ARGUMENT", "INVALID_ARGUMENT", a.lease, "", ""]);
  expect([await count("inFlight"), await count("retrying"), await count("dead", "other")]).toEqual([0, 1, 1]);
});

it("in the SDK, a refused settlement holds up the later ones of its sender, and no others", async () => {
  const { server, consumer, fill, count } = await start();
  await fill(1, 2);
  const [a, b] = await consumer.pull({ topic, group, maxMessages: 2 }).take(2);
  const delay = vi.spyOn(Backoff.prototype, "nextDelayMs").mockReturnValue(3_600_000);
  const channel = openChannel(server.address);
  const [refused, other] = [{ refused: vi.fn() }, { refused: vi.fn() }];
  const stream = SharedSettleStream.join(channel, refused);
  SharedSettleStream.join(channel, other);
  onTestFinished(() => (stream.leave(refused), stream.leave(other), channel.close(), delay.mockRestore()));
  const ack = (first: string) => ({ case: "ack" as const, value: { ranges: [{ first, count: 1 }] } });

  void stream.submit(refused, ack("nonsense"));
  await expect.poll(() => refused.refused.mock.calls).toHaveLength(1);
  void stream.submit(refused, ack(a.lease));
  expect((await stream.submit(other, ack(b.lease))).stale).toEqual([]);
  expect(await count("inFlight")).toBe(1);
});

it.each([
  ["LIMIT_EXCEEDED", { settlements: Array(4097).fill({}) }],
  ["INVALID_ARGUMENT", Buffer.from([0x0a, 0x7f])],
])("Settle ends with %s at a request that it cannot take", async (code, request) => {
  const stream = (await start()).consumer.settle();
  stream.write(request);
  await expect(stream.rest()).rejects.toMatchObject({ code });
});

it("a reply lists as many stale ranges as fit a response, and counts the other leases", async () => {
  const { consumer, producer } = await start({ shards: 1 });
  await producer.send({ topic, messages: Array(10).fill({}) });
  const messages = await consumer.pull({ topic, group, order: Order.NONE, maxMessages: 10 }).take(10);
  await consumer.nack({ leases: messages.filter((_, index) => index % 2).map(({ lease }) => lease) });
  // The last range holds five stale leases, each between live ones.
  const gone = Array.from({ length: 65_535 }, (_, index) => ({
    first: `0.${"f".repeat(32)}:${9e14 + 2 * index}`,
    count: 1,
  }));
  const { stale, staleOmitted } = await consumer.ack({ ranges: [...gone, { first: messages[0].lease, count: 10 }] });
  expect([stale.length, staleOmitted]).toEqual([65_536, 4]);
});
