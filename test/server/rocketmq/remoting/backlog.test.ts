/** A backlog that has left the log's tail is read into buffers that are used again. No consumer may see that. */
import { setImmediate, setTimeout } from "node:timers/promises";
import { afterAll, beforeAll, beforeEach, expect, it, onTestFinished } from "vitest";
import { type Client, connect } from "../../../../src/client/index.js";
import { releaseBuffer, takeBuffer } from "../../../../src/common/util/buffer-pool.js";
import { type Server, startServer } from "../../../../src/server/server.js";
import { encodeBatch, type MessageRecord, RemotingClient, sendFields } from "../../../support/remoting-client.js";
import { ClassicConsumer, type ConsumerOptions, eventually } from "./consumer.js";

const TOPIC = "backlog";
const QUEUES = [0, 1];
const BATCH_MESSAGES = 40;
/** For each queue. That makes about 40 MB in all. */
const MESSAGES = 120 * BATCH_MESSAGES;
const SEND_BATCH = 320;

let server: Server;
let gantry: Client;

const idOf = (queue: number, offset: number) => `${queue}F${offset}`.padStart(32, "0");
const bodyOf = (queue: number, offset: number) => Buffer.alloc(100 + ((offset * 7919) % 8000), `${queue}:${offset};`);
const start = (options: ConsumerOptions) => ClassicConsumer.start(server.rocketmqRemoting!, TOPIC, options);

beforeAll(async () => {
  server = await startServer({ rocketmqRemoting: "127.0.0.1:0", segmentBytes: 4 * 1024 * 1024 });
  gantry = connect(server.address);
  await gantry.admin.createTopic({ name: TOPIC, queues: QUEUES.length });
  const producer = await RemotingClient.connect(server.rocketmqRemoting!);
  const sendBatch = async (queue: number, first: number) => {
    const messages = Array.from({ length: BATCH_MESSAGES }, (_, index) => ({
      body: bodyOf(queue, first + index),
      properties: { UNIQ_KEY: idOf(queue, first + index), TAGS: "paid" },
    }));
    const answer = await producer.call(SEND_BATCH, sendFields(TOPIC, { queue }), encodeBatch(messages));
    expect(answer).toMatchObject({ code: 0, fields: { queueOffset: `${first}` } });
  };
  for (let first = 0; first < MESSAGES; first += 4 * BATCH_MESSAGES)
    await Promise.all([0, 1, 2, 3].flatMap((n) => QUEUES.map((queue) => sendBatch(queue, first + n * BATCH_MESSAGES))));
  await producer.close();
});

afterAll(async () => {
  await gantry.close();
  await server.close();
});

// The server shares this process's pool. Spoiling its spare buffers shows up any use of one after its release.
beforeEach(() => {
  const timer = setInterval(() => {
    const taken = [128, 1024, 1024, 1024].map((kib) => takeBuffer(kib * 1024).fill(0xee));
    for (const buffer of taken) releaseBuffer(buffer);
  }, 2);
  return () => clearInterval(timer);
});

function expectIntact(records: MessageRecord[], queue: number, first: number): void {
  const wrong = records.findIndex(({ queueId, queueOffset, body, properties }, index) => {
    const offset = first + index;
    const { UNIQ_KEY, TAGS, GANTRY_AT } = properties;
    const isInPlace = queueId === queue && queueOffset === offset && GANTRY_AT === `${queue}:${offset}`;
    return !(isInPlace && UNIQ_KEY === idOf(queue, offset) && TAGS === "paid" && body.equals(bodyOf(queue, offset)));
  });
  expect(wrong, `a wrong record in queue ${queue}, in the pull from ${first}`).toBe(-1);
}

async function read(consumer: ClassicConsumer, queueId: number, maxMsgNums: number, from = 0, until = MESSAGES) {
  for (let offset = from; offset < until;) {
    const fields = { queueId, maxMsgNums: Math.min(maxMsgNums, until - offset), commit: offset, waitMs: 1000 };
    const { code, records, next } = await consumer.pull(offset, fields);
    expect([0, 19]).toContain(code);
    expect(records.length).toBeLessThanOrEqual(fields.maxMsgNums);
    expectIntact(records, queueId, offset);
    expect(next).toBe((offset += records.length));
  }
}

async function readAll(group: string, maxMsgNums: number) {
  const consumer = await start({ group });
  await Promise.all(QUEUES.map((queue) => read(consumer, queue, maxMsgNums)));
}

it("a backlog comes back byte for byte to a fast and a slow classic group, and to the SDK, all at once", async () => {
  const seen = new Set<string>();
  const wrong: string[] = [];
  await gantry.admin.createGroup({ name: "sdk", topic: TOPIC, from: "earliest" });
  const sdk = gantry.consume({ topic: TOPIC, group: "sdk" }, async ({ queue, offset, body }) => {
    await setImmediate();
    seen.add(`${queue}:${offset}`);
    if (!bodyOf(queue, Number(offset)).equals(body)) wrong.push(`${queue}:${offset}`);
  });
  onTestFinished(() => sdk.close());
  await Promise.all([readAll("fast", 1024), readAll("slow", 27)]);
  await eventually(() => seen.size).toBe(QUEUES.length * MESSAGES);
  expect(wrong).toEqual([]);
});

it("responses that wait for a client stay intact while another group reads", async () => {
  const stalled = await start({ group: "stalled" });
  await read(stalled, 0, 1, 0, 1);
  stalled.client.socket.pause();
  const offsets = Array.from({ length: 24 }, (_, index) => 1 + 200 * index);
  const pulls = offsets.map((offset) => stalled.pull(offset, { maxMsgNums: 200, waitMs: 1000 }));
  await readAll("busy", 200);
  stalled.client.socket.resume();
  const answers = await Promise.all(pulls);
  answers.forEach(({ records }, index) => expectIntact(records, 0, offsets[index]!));
  expect(answers.some(({ records }) => records.length > 0)).toBe(true);
});

it("a queue that changes hands goes on where its last member stopped", async () => {
  const members = await Promise.all([1, 2, 3].map((n) => start({ group: "shared", id: `10.0.0.${n}@1` })));
  const stretch = MESSAGES / 6;
  for (let turn = 0; turn < 6; turn++) {
    const [from, until] = [turn * stretch, (turn + 1) * stretch];
    await Promise.all(
      QUEUES.map(async (queueId) => {
        const member = members[(turn + queueId) % members.length]!;
        expect(await member.offset(14, { queueId })).toBe(from);
        await read(member, queueId, 90, from, until);
        await member.commit(until, { queueId });
      }),
    );
    // Only a cursor that has rested is taken for a predecessor's, so some turns follow a pause and some do not.
    if (turn < 2) await setTimeout(120);
  }
});
