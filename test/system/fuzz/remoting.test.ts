import { deflateSync } from "node:zlib";
import { afterAll, beforeAll, expect } from "vitest";
import { GantryError } from "../../../src/common/model/errors.js";
import { unpackLz4 } from "../../../src/server/rocketmq/remoting/messages/lz4.js";
import { unpackZstd } from "../../../src/server/rocketmq/remoting/messages/zstd.js";
import { REQUEST } from "../../../src/server/rocketmq/remoting/wire/codes.js";
import type { Command } from "../../../src/server/rocketmq/remoting/wire/command.js";
import { FrameReader } from "../../../src/server/rocketmq/remoting/wire/frame-reader.js";
import { type Server, startServer } from "../../../src/server/server.js";
import { COMPRESSED } from "../../server/rocketmq/remoting/compressed-samples.js";
import {
  encodeBatch,
  encodeFrame,
  encodeProperties,
  type Fields,
  RemotingClient,
  sendFields,
} from "../../support/remoting-client.js";
import { checkErrorText, type Dice, fuzz, mutate } from "./fuzz.js";

const ODD_TEXTS = [
  "",
  "-1",
  "0",
  "1",
  "4",
  "1.5",
  "true",
  "9".repeat(19),
  "9".repeat(400),
  "\x01\x02\n",
  "é",
  "%",
  "%RETRY%g",
  "%DLQ%g",
  "a%t",
  "__proto__",
];
const PROPERTY_NAMES = [
  "TAGS",
  "KEYS",
  "UNIQ_KEY",
  "DELAY",
  "TIMER_DELAY_SEC",
  "TIMER_DELIVER_MS",
  "PGROUP",
  "TTL",
  "CHECK_IMMUNITY_TIME_IN_SECONDS",
  "_SYS_MSG_PRIORITY_",
  "REPLY_TO_CLIENT",
  "CORRELATION_ID",
  "RETRY_TOPIC",
  "__GANTRY_ORIGINAL",
  "other",
];
const QUEUE = { brokerName: "gantry", queueId: 0, topic: "t" };
const SUBSCRIPTION = { topic: "t", subString: "a || b", expressionType: "TAG", subVersion: 1 };
/** With every field that any request has. */
const FIELDS: Fields = {
  ...{ topic: "t", originTopic: "t", consumerGroup: "g", group: "g", producerGroup: "p", clientID: "c", key: "k" },
  ...{
    queueId: 0,
    queueOffset: 0,
    offset: 0,
    commitOffset: 0,
    maxMsgNums: 4,
    maxNum: 4,
    sysFlag: 4,
    subscription: "*",
  },
  ...{ timestamp: 0, beginTimestamp: 0, endTimestamp: 2n ** 63n - 1n, delayLevel: 0, maxReconsumeTimes: 2 },
  ...{
    commitOrRollback: 8,
    transactionId: "0".repeat(24),
    recallHandle: "djEgdCBnIDEgMDow",
    readQueueNums: 2,
    writeQueueNums: 2,
  },
  ...{ invisibleTime: 5000, pollTime: 0, initMode: 0, extraInfo: "0 1 5000 0 0 gantry 0 0", perm: 6 },
};
const BODY = {
  ...{ clientID: "c", clientId: "c", consumerGroup: "g", group: "g", groupName: "g", topic: "t", mqSet: [QUEUE] },
  subscriptionData: SUBSCRIPTION,
  producerDataSet: [{ groupName: "p" }],
  consumerDataSet: [
    {
      groupName: "g",
      consumeType: "CONSUME_PASSIVELY",
      messageModel: "CLUSTERING",
      subscriptionDataSet: [SUBSCRIPTION],
    },
  ],
};

/** A copy in which a few values, at any depth, are missing or odd. */
function garble(dice: Dice, value: unknown, odd: readonly unknown[]): unknown {
  if (typeof value !== "object" || value === null) return value;
  const entries = Object.entries(value).map(([name, one]) => [
    name,
    dice.below(12) === 0 ? dice.pick(odd) : garble(dice, one, odd),
  ]);
  return Array.isArray(value) ? entries.map(([, one]) => one) : Object.fromEntries(entries);
}

function someProperties(dice: Dice): Record<string, string> {
  return Object.fromEntries(
    Array.from({ length: dice.below(5) }, () => [dice.pick(PROPERTY_NAMES), dice.pick(ODD_TEXTS)]),
  );
}

function someFrames(dice: Dice) {
  return Array.from({ length: 1 + dice.below(4) }, (_, opaque) => ({
    code: dice.pick(Object.values(REQUEST)),
    opaque,
    fields: someProperties(dice),
    body: dice.bytes(dice.pick([0, 5, 300])),
  }));
}

/** What a reader makes of the bytes, cut into chunks at random. */
function readAll(dice: Dice, bytes: Buffer, chunkBytes = [3, 50, 5000]): unknown[] {
  const seen: unknown[] = [];
  const reader = new FrameReader({
    wantsMore: () => dice.below(3) > 0,
    frame: (command) => seen.push(command),
    oversized: (command) => seen.push(command),
  });
  try {
    for (let at = 0; at < bytes.length;) {
      at += reader.read(bytes.subarray(at, at + 1 + dice.below(dice.pick(chunkBytes))));
      expect(reader.heldBytes).toBeLessThanOrEqual(2 * at);
    }
  } catch (error) {
    if (!(error instanceof GantryError)) throw error;
    checkErrorText(error.message);
    seen.push(error.message);
  }
  return seen;
}

fuzz("Remoting frames read the same however they are cut, and damaged ones are refused", 300, (dice) => {
  const frames = someFrames(dice);
  const bytes = Buffer.concat(frames.map((frame) => encodeFrame(frame, dice.below(2) === 0)));
  expect(readAll(dice, bytes)).toMatchObject(frames);
  const damaged = mutate(dice, bytes);
  expect(readAll(dice, damaged)).toEqual(readAll(dice, damaged));
});

fuzz("a large Remoting frame reads the same from chunks of any size", 20, (dice) => {
  const frames = someFrames(dice).map((frame) => ({
    ...frame,
    body: Buffer.alloc(dice.below(200_000), dice.bytes(251)),
  }));
  const read = readAll(dice, Buffer.concat(frames.map((frame) => encodeFrame(frame, false))), [50, 30_000, 65_536]);
  expect(read.map((frame, index) => (frame as Command).body.equals(frames[index]!.body))).toEqual(
    frames.map(() => true),
  );
});

fuzz("a damaged LZ4 or Zstandard body stays within its bound", 200, (dice) => {
  for (const [unpack, sample] of [
    [unpackLz4, COMPRESSED.lz4],
    [unpackZstd, COMPRESSED.zstd],
  ] as const) {
    let size = 0;
    try {
      size = unpack(mutate(dice, sample), 8192).length;
    } catch {
      // Any error counts as a refusal.
    }
    expect(size).toBeLessThanOrEqual(8192);
  }
});

let server: Server;
const errors: unknown[] = [];

beforeAll(async () => {
  const ignore = () => undefined;
  const logger = { debug: ignore, info: ignore, warn: ignore, error: (fields: object) => void errors.push(fields) };
  server = await startServer({ rocketmqRemoting: "127.0.0.1:0", logger });
});
afterAll(() => server.close());

function someRequest(dice: Dice): [number, Fields, unknown] {
  const code = dice.pick([...Object.values(REQUEST), REQUEST.sendShort, REQUEST.sendShort, REQUEST.sendBatch]);
  const properties = someProperties(dice);
  const fields = { ...FIELDS, ...sendFields("t", { properties, sysFlag: dice.pick([0, 0, 0, 4, 1, 0x101, 0x201]) }) };
  const packed = dice.pick([
    deflateSync("body"),
    COMPRESSED.lz4,
    encodeBatch([{ body: "a", properties }, { properties }]),
  ]);
  const json = garble(dice, BODY, [undefined, null, 7, -1, [], {}, [null], ...ODD_TEXTS]);
  const isSend = code === REQUEST.sendShort || code === REQUEST.sendBatch;
  const body = isSend ? dice.pick([packed, mutate(dice, packed)]) : json;
  return [
    code,
    garble(dice, { ...fields, properties: encodeProperties(properties) }, [undefined, ...ODD_TEXTS]) as Fields,
    body,
  ];
}

fuzz("no Remoting request makes the server fail unexpectedly", 100, async (dice) => {
  const client = await RemotingClient.connect(server.rocketmqRemoting!, { binary: dice.below(2) === 0 });
  const remarks: string[] = [];
  for (let count = 8; count > 0; count--) {
    // Some requests rightly wait, or get no answer.
    client.call(...someRequest(dice)).then(
      ({ remark }) => remarks.push(remark),
      () => undefined,
    );
  }
  expect((await client.send("alive")).code).toBe(0);
  await client.close();
  remarks.forEach(checkErrorText);
  expect(errors.splice(0)).toEqual([]);
});
