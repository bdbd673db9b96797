// What each scenario of the classic clients must see. docs/rocketmq.md lists where RocketMQ itself gives another answer.
import { expect } from "vitest";
import type { Client } from "../../../../src/client/index.js";
import { until } from "../driver.js";
import { drained } from "../scenarios.js";
import type { ClassicClient, Outcome } from "./programs.js";

const ILLEGAL_MESSAGE = 13;
const BAD_FILTER = 23;
/** The client's own code. */
const NO_MESSAGE = 208;

const FIELDS = { message: ["paid", "invoice-81 customer-7", "zürich", 42, 0], sameId: true, sameTopic: true };
const CHECKED = ["unknown-commit", "unknown-rollback"];

const EVERY_LANGUAGE = {
  compressed: true,
  delayLevel: { bodies: ["level-2"], waited: true },
  requestReply: "re: ping",
  deadLetter: [0, 1, 2],
  tagFilter: ["red 1", "blue 9", "red 7"],
  sqlFilter: ["green 5", "red 7"],
  rebalance: "shared, then taken over",
};

const LOOKUP = { byKey: ["a-1", "a-2"], atMostOne: 1, byId: "a-2", byOffsetId: ["b-1"], absent: NO_MESSAGE };
const NAMESPACES = ["west", "east"].map((body) => ({ bodies: [body], sameTopic: true }));

const JAVA = {
  ...EVERY_LANGUAGE,
  fields: expect.objectContaining({
    ...FIELDS,
    status: "SEND_OK",
    sameOffsetId: true,
    samePlace: true,
    timesInOrder: true,
  }),
  sendModes: {
    places: { sync: "0@0", async: "1@0", "one-way": "2@0", selected: "3@0", "batch-1": "3@1", "batch-2": "3@2" },
    async: "SEND_OK",
    batchOffset: 1,
    sameBatchIds: true,
  },
  sentTwice: ["first", "second"],
  largestBody: ILLEGAL_MESSAGE,
  newTopic: ["first"],
  transactions: {
    bodies: ["commit", "last", "unknown-commit"],
    checked: CHECKED,
    sameTopic: true,
    sameTransactionId: true,
  },
  offsets: { lowest: 0, between: 1, future: 2, earliestTime: true },
  traced: { bodies: ["traced"], traceOn: true },
  orderly: [
    [0, 2, 4, 6, 8, 10],
    [1, 3, 5, 7, 9, 11],
  ],
  orderlyGivesUp: ["poison", "next"],
  retries: { reconsumeTimes: [0, 1, 2], message: ["paid", "eu"], sameId: true, sameTopic: true },
  badFilter: BAD_FILTER,
  // As in RocketMQ, "last" reads a young topic from its start.
  startingPoints: {
    FIRST_OFFSET: ["old", "recent", "new"],
    LAST_OFFSET: ["old", "recent", "new"],
    TIMESTAMP: ["recent", "new"],
  },
  broadcast: Array(2).fill(["queue-0", "queue-1"]),
  resume: ["after"],
  litePull: [["before"], ["after"]],
  assignAndSeek: [
    ["1", "3", "5", "7"],
    ["5", "7"],
  ],
  namespaces: NAMESPACES,
};

export const EXPECTED: Record<ClassicClient, Record<string, unknown>> = {
  // Before 5.3, a lookup by offset id does not name the topic.
  java4: { ...JAVA, lookup: { ...LOOKUP, byOffsetId: [] } },
  java5: {
    ...JAVA,
    lookup: LOOKUP,
    timers: { bodies: ["milliseconds", "moment", "seconds"], waited: true },
    recall: { sameId: true },
    codecs: { LZ4: 0, ZSTD: 0 },
    pop: { bodies: ["a", "b", "c", "flaky"], popped: true, sameTopic: true },
    namespacesV2: NAMESPACES,
  },
  spring: {
    objects: ["2 paid books"],
    sendModes: ["async", "batch-1", "batch-2", "level", "one-way", "sync", "timer"],
    orderly: ["0", "1", "2", "3", "4"],
    retries: ["reconsumed 0", "reconsumed 1"],
    requestReply: "re: ping",
    transactions: ["COMMIT", "UNKNOWN"],
    receive: ["pulled"],
  },
  go: {
    ...EVERY_LANGUAGE,
    fields: expect.objectContaining({ ...FIELDS, orderKey: "one" }),
    sendModes: ["async", "batch-1", "batch-2", "one-way", "sync"],
    transactions: { bodies: ["commit", "first", "last", "unknown-commit"], checked: CHECKED },
    orderly: ["0", "1", "2", "3", "4"],
    broadcast: Array(2).fill(["a", "b"]),
    pull: [["0", "1", "2"], ["2"]],
    namespaces: [["west"], ["east"]],
  },
};

function deadLettered(gantry: Client, { topic }: Outcome) {
  return until(async () => {
    const bodies = [];
    for await (const { message } of gantry.admin.listDeadLetters({ topic, group: topic })) bodies.push(message.text());
    expect(bodies).toEqual(["poison"]);
  });
}

const delayed =
  (count: number) =>
  (gantry: Client, { topic }: Outcome) =>
    until(async () => expect((await gantry.admin.describeTopic(topic)).status.delayed).toBe(count));

/** What Gantry's own API must show after a scenario. */
export const AFTERWARDS: Record<string, (gantry: Client, outcome: Outcome) => Promise<unknown>> = {
  async fields(gantry, { topic, saw }) {
    const { id, orderKey } = saw as { id: string; orderKey?: string };
    const found = [];
    for await (const { message } of gantry.admin.findMessages({ topic, id })) found.push(message);
    const lookupKeys = ["invoice-81", "customer-7"];
    expect(found[0]).toMatchObject({ tag: "paid", lookupKeys });
    const properties = { region: "zürich", ...(orderKey && { SHARDING_KEY: orderKey }) };
    expect([found[0]!.text(), found[0]!.properties]).toEqual(["größe 🙂", properties]);
  },
  transactions: (gantry, { topic }) =>
    until(async () => expect((await gantry.admin.describeTopic(topic)).status.undecided).toBe(0)),
  deadLetter: deadLettered,
  orderlyGivesUp: deadLettered,
  delayLevel: delayed(1),
  recall: delayed(0),
  pop: (gantry, { topic }) => drained(gantry, topic, topic),
};
