import { EventEmitter, once } from "node:events";
import { crc32 } from "node:zlib";
import { MessageSchema } from "../../gen/gantry/v1/message_pb.js";
import { RandomPayloads } from "../../src/cli/commands/bench/payloads.js";
import { framedBytes, type MessageBytes, RUN_HEADER_BYTES, writeRun } from "../../src/engine/state/records/run.js";
import { INDEXER_VERSION, indexRecord } from "../../src/engine/state/records/terms.js";
import { systemClock } from "../../src/common/util/clock.js";
import { DEFAULTS } from "../../src/common/model/limits.js";
import { silentLogger } from "../../src/common/util/logger.js";
import { encode } from "../../src/common/rpc/codec.js";
import type { LogStore } from "../../src/engine/log/log-store.js";
import { nodeDisk } from "../../src/engine/log/disk/node-disk.js";
import { openLogStore } from "../../src/engine/log/open-log-store.js";
import { withDirectory } from "../processes.js";
import { type Context, ensure, formatBodySize, type Scenario } from "../scenario.js";

const QUEUES = 8;
const RUN_MESSAGES = 60;
const BATCH_MESSAGES = QUEUES * RUN_MESSAGES;
/** As much as the store keeps in memory, so that the plain copy meets the same caches. */
const RING_BYTES = 8 * 1024 * 1024;

export const append: Scenario = {
  method:
    "The storage engine alone, on real files. An append takes 480 messages in 8 queues, and frames, checksums and " +
    "indexes them; the clock stops before its sync. Keyed messages each have an order key of their own. The baseline " +
    "copies the same records to a buffer and takes their CRC-32. The first fifth of the appends is not counted.",
  run: (context: Context): Promise<void> =>
    context.eachRound(async () => {
      for (const bodyBytes of [1024, 100]) {
        for (const keyed of [false, true]) {
          await withDirectory((directory: string) => measure(context, directory, bodyBytes, keyed));
        }
      }
    }),
};

function openStore(directory: string): Promise<LogStore> {
  const ignore = (): void => undefined;
  return openLogStore({
    disk: nodeDisk,
    clock: systemClock,
    logger: silentLogger,
    directory,
    shard: 0,
    segmentBytes: DEFAULTS.segmentBytes,
    indexer: indexRecord,
    indexerVersion: INDEXER_VERSION,
    replayer: { restore: ignore, replay: ignore, skip: ignore },
  });
}

/** One run for each queue, as a broker builds them from a frame. */
function batchOf(batch: number, payloads: RandomPayloads, keyed: boolean): Buffer[] {
  return Array.from({ length: QUEUES }, (_: unknown, queue: number): Buffer => {
    const firstSerial = batch * BATCH_MESSAGES + queue * RUN_MESSAGES;
    const messages = Array.from({ length: RUN_MESSAGES }, (_: unknown, index: number): MessageBytes => {
      const number = firstSerial + index;
      const bytes = encode(MessageSchema, { body: payloads.bodyOf(number), orderKey: keyed ? `key-${number}` : "" });
      return { bytes, start: 0, end: bytes.length };
    });
    const record = Buffer.allocUnsafe(messages.reduce((sum, message) => sum + framedBytes(message), RUN_HEADER_BYTES));
    const place = { topicId: "0123456789abcdef", queue, firstOffset: batch * RUN_MESSAGES, count: RUN_MESSAGES };
    writeRun(record, 0, { ...place, storedAtMs: Date.now(), epoch: 1, firstSerial, hasKeys: keyed }, messages, 0);
    return record;
  });
}

async function measure(context: Context, directory: string, bodyBytes: number, keyed: boolean): Promise<void> {
  const counted = context.quick ? 8 : 1000;
  const payloads = new RandomPayloads(bodyBytes);
  const ring = Buffer.alloc(RING_BYTES);
  const events = new EventEmitter();
  const store = await openStore(directory);
  store.listen({ synced: () => events.emit("synced"), failed: (error: Error) => events.emit("error", error) });
  let [appendMs, copyMs, ringAt] = [0, 0, 0];
  try {
    for (let batch = 0; batch < counted * 1.25; batch++) {
      const records = batchOf(batch, payloads, keyed);
      const startedMs = performance.now();
      const refs = store.append(records, 1);
      const appendedMs = performance.now();
      for (const record of records) {
        if (ringAt + record.length > RING_BYTES) ringAt = 0;
        ringAt += record.copy(ring, ringAt);
        crc32(record);
      }
      if (batch >= counted / 4) {
        copyMs += performance.now() - appendedMs;
        appendMs += appendedMs - startedMs;
      }
      while (store.syncedPosition < store.endPosition) await once(events, "synced");
      store.markCommitted(store.syncedPosition);
      const stored = await store.read(refs);
      const isSame = stored.every((record, index) => typeof record !== "string" && record.equals(records[index]!));
      ensure(isSame, `append ${batch} reads back changed`);
    }
  } finally {
    await store.close();
  }
  const name = `${formatBodySize(bodyBytes)}, ${keyed ? "keyed" : "unkeyed"}`;
  context.record(`${name}: append`, (appendMs * 1000) / (counted * BATCH_MESSAGES), "µs/message");
  context.record(`${name}: copy and checksum`, (copyMs * 1000) / (counted * BATCH_MESSAGES), "µs/message");
}
