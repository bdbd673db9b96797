// Lengthens a stopped shard's log by very many small segments. It uses the product's own writers, but syncs nothing and
// writes a few large index files, as merging would leave them. Sending the same messages would take an hour.
import { create, toBinary } from "@bufbuild/protobuf";
import { MessageSchema } from "../../gen/gantry/v1/message_pb.js";
import { systemClock as clock } from "../../src/common/util/clock.js";
import { silentLogger as logger } from "../../src/common/util/logger.js";
import { RangeSet } from "../../src/common/util/range-set.js";
import { writeCheckedFile } from "../../src/engine/log/disk/checked-file.js";
import { nodeDisk } from "../../src/engine/log/disk/node-disk.js";
import { wrapDisk } from "../../src/engine/log/disk/wrapped-disk.js";
import { Cursor } from "../../src/engine/log/index/cursor.js";
import { writeIndexFile } from "../../src/engine/log/index/index-file-writer.js";
import { MemoryTable } from "../../src/engine/log/index/memory-table.js";
import { openLogStore } from "../../src/engine/log/open-log-store.js";
import { UNIT_BYTES } from "../../src/engine/log/segments/fragments.js";
import { LogWriter } from "../../src/engine/log/segments/log-writer.js";
import { SegmentScanner } from "../../src/engine/log/segments/segment-scanner.js";
import { ShardDirectory } from "../../src/engine/log/shard-directory.js";
import { encodeSnapshot, SNAPSHOT_FORMAT } from "../../src/engine/log/snapshots/snapshot-file.js";
import { Recovery } from "../../src/engine/shard/recovery.js";
import { framedBytes, RUN_HEADER_BYTES, writeRun } from "../../src/engine/state/records/run.js";
import { INDEXER_VERSION as indexerVersion, indexRecord } from "../../src/engine/state/records/terms.js";
import type { ShardState } from "../../src/engine/state/shard-state.js";

export const MESSAGES_PER_SEGMENT = 10;
/** So that ten messages fill the smallest segment that the store can write. */
const BODY: Buffer = Buffer.alloc(700, "x");
const INDEX_FILES = 5;
const SEGMENTS_PER_WAIT = 256;
/** Above that of any snapshot that the server has saved while the topics were created. */
const SNAPSHOT_SEQUENCES = [1000, 1001];

const disk = wrapDisk(nodeDisk, {
  open: (path, mode) =>
    nodeDisk.open(path, mode === "durable" && !path.endsWith("0".repeat(16) + ".log") ? "replace" : mode),
  syncDirectory: () => Promise.resolve(),
});

export function keyOf(number: number): string {
  return `invoice-${number}`;
}

function runOf(state: ShardState, topicId: string, number: number): Buffer {
  const bytes = Buffer.from(
    toBinary(MessageSchema, create(MessageSchema, { body: BODY, lookupKeys: [keyOf(number)] })),
  );
  const message = { bytes, start: 0, end: bytes.length };
  const record = Buffer.allocUnsafe(RUN_HEADER_BYTES + framedBytes(message));
  const place = { topicId, queue: 0, firstOffset: state.topics.byId.get(topicId)!.queue(0).next, count: 1 };
  const stamp = { storedAtMs: Date.now(), epoch: state.epoch, firstSerial: number };
  writeRun(record, 0, { ...place, ...stamp, hasKeys: true }, [message], 0);
  return record;
}

/** Message N goes to queue 0 of the Nth of `topics`, round and round. The shard must still be in its first segment. */
export async function addSegments(path: string, topics: readonly string[], count: number): Promise<void> {
  const shard = 0;
  const directory = new ShardDirectory(disk, path, shard);
  const replayer = new Recovery(shard);
  const options = { shard, directory: path, disk: nodeDisk, clock, logger, segmentBytes: UNIT_BYTES, indexerVersion };
  const log = await openLogStore({ ...options, indexer: indexRecord, replayer });
  const [first, epochs] = [{ start: 0, end: log.endPosition }, log.epochStarts()];
  await log.close();
  const { state } = replayer;
  const ids = topics.map((name) => [...state.topics.byId.values()].find((topic) => topic.name === name)!.id);

  const table = new MemoryTable(indexRecord, () => 0);
  for await (const batch of new SegmentScanner(directory, 0).records(first))
    for (const item of batch) if ("record" in item) table.index(item.record, item.ref);
  const ignore = (): undefined => undefined;
  const events = { beforeWrite: ignore, sealed: ignore, synced: ignore, stalled: ignore, failed: ignore };
  const writer = new LogWriter(directory, UNIT_BYTES, first, events);
  let indexed = { end: 0, generation: 0 };
  for (let segment = 0; segment <= count; segment++) {
    const records = Array.from({ length: MESSAGES_PER_SEGMENT }, (_, at) => {
      const number = segment * MESSAGES_PER_SEGMENT + at;
      return runOf(state, ids[number % ids.length]!, number);
    });
    writer.sealBeforeNextAppend();
    const refs = writer.append(records, state.epoch);
    if (segment > 0 && segment % (count / INDEX_FILES) === 0) {
      const name = { start: indexed.end, end: writer.openBase, generation: indexed.generation + 1 };
      const cursors = table.take().map(({ words }) => new Cursor(words, 0, words.length));
      await writeIndexFile(
        directory,
        { ...name, shard, indexerVersion, partial: 0 },
        cursors,
        new RangeSet(),
        undefined,
      );
      indexed = name;
    }
    for (const [at, record] of records.entries()) {
      table.index(record, refs[at]!);
      state.apply(record, writer.openBase);
    }
    if (segment % SEGMENTS_PER_WAIT === 0) await writer.whenSynced(writer.tail.end);
  }
  const snapshot = encodeSnapshot(shard, { position: writer.tail.end, epochs, sections: state.save() });
  await writer.close();
  for (const sequence of SNAPSHOT_SEQUENCES)
    await writeCheckedFile(disk, directory.pathOf("snapshot", sequence), SNAPSHOT_FORMAT, snapshot);
}
