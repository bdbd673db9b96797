import { expect, onTestFinished, test } from "vitest";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { openLogStore } from "../../../src/engine/log/open-log-store.js";
import { Journal } from "../../../src/engine/shard/journal.js";
import { Counters } from "../../../src/engine/shard/queries/counters.js";
import { Recovery } from "../../../src/engine/shard/recovery.js";
import { encodeEvent, type EventInit } from "../../../src/engine/state/records/records.js";
import { writeRun } from "../../../src/engine/state/records/run.js";
import { INDEXER_VERSION, indexRecord } from "../../../src/engine/state/records/terms.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";

const topicId = "00000000000000a1";
const groupId = "00000000000000b1";
const id = { epoch: 1, serial: 7 };
const held = { topicId, id };

function run(firstOffset: number) {
  const header = { topicId, queue: 0, firstOffset, count: 1, storedAtMs: 1, epoch: 1, firstSerial: 1, hasKeys: false };
  const bytes = Buffer.alloc(64);
  return bytes.subarray(0, writeRun(bytes, 0, header, [{ bytes, start: 0, end: 0 }], 0));
}

async function open(disk: SimulatedDisk) {
  const replayer = new Recovery(0);
  const log = await openLogStore({
    ...{ disk, clock: systemClock, logger: silentLogger, directory: "/shard", shard: 0, segmentBytes: 65_536 },
    ...{ indexer: indexRecord, indexerVersion: INDEXER_VERSION, replayer },
  });
  onTestFinished(() => log.close());
  const { state } = replayer;
  const writer = { epoch: 1, appended() {}, allowsFormat: () => true };
  return { log, state, journal: new Journal(log, state, { committed: 0 }, writer, new Counters(state), () => {}) };
}

const trim = (earliest: number): EventInit => ({ case: "trim", value: { topicId, queues: [{ queue: 0, earliest }] } });
const letter: EventInit = { case: "deadLetter", value: { groupId, number: 1, held } };
const slot = { wheel: 0, dueAtMs: 50, number: 1 };
const delayed: EventInit = { case: "delayed", value: { held, slot } };
const fired: EventInit = { case: "timersFired", value: { through: slot, enqueued: { [topicId]: 1 } } };
const end = (outcome: Outcome): EventInit => ({ case: "transactionStep", value: { topicId, id, outcome } });

test.each<[string, (Buffer | EventInit)[], Buffer | EventInit]>([
  ["an offset must name one message", [run(0), run(1)], run(1)],
  ["a trim must not bring messages back", [run(0), run(1), trim(2)], trim(1)],
  ["offsets must jump forward", [run(0), run(1)], { case: "offsetsJumped", value: { topicId, next: { 0: 1 } } }],
  ["a number must name one dead letter", [letter], letter],
  ["a timer must fire once", [delayed, fired], fired],
  ["a timer must not be set behind", [delayed, fired], { case: "delayed", value: { held, slot: { dueAtMs: 49 } } }],
  [
    "a transaction must have one outcome",
    [{ case: "half", value: { held, plan: {} } }, end(Outcome.COMMIT)],
    end(Outcome.ROLLBACK),
  ],
])("%s: a leader's record that breaks this is refused, and a stored one is replayed", async (rule, before, wrong) => {
  const disk = new SimulatedDisk({ seed: 1 });
  const { log, journal } = await open(disk);
  journal.write([
    { case: "topicDefined", value: { id: topicId, queueShards: [0], settings: {} } },
    { case: "groupDefined", value: { definition: { id: groupId, topicId, settings: {} } } },
  ]);
  for (const record of before) journal.write([record]);
  const { endPosition } = log;
  expect(() => journal.write([wrong])).toThrow(rule);
  expect(log.endPosition).toBe(endPosition);

  log.append([Buffer.isBuffer(wrong) ? wrong : encodeEvent(wrong).record], 1);
  await log.close();
  expect((await open(disk)).log.endPosition).toBe(log.endPosition);
});
