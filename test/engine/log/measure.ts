// Measures the storage engine alone, on real files: npx tsx test/engine/log/measure.ts append | lookup [messages]
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import { join } from "node:path";
import { systemClock } from "../../../src/common/util/clock.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import type { Indexer, LogStore } from "../../../src/engine/log/log-store.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { openLogStore } from "../../../src/engine/log/open-log-store.js";

const MiB = 2 ** 20;
const QUEUES = 8;
const START = { major: 0, minor: 0 };
const spread = (value: number) => Math.imul(value ^ (value >>> 15), 0x2c1b3c6d) >>> 0;
const median = (values: number[]) => values.sort((a, b) => a - b)[values.length >> 1]!;

/** A record starts with its first message's number and its count of keyed messages, each of which has two terms. */
const indexer: Indexer = (record, terms) => {
  const first = record.readUInt32LE(0);
  for (let kind = 0; kind < 3; kind++) terms.add(spread(kind * QUEUES + (spread(first) % QUEUES)), 0, first, 0);
  for (let message = first, end = first + record.readUInt32LE(4); message < end; message++) {
    terms.add(spread(message), 1, first, 0);
    terms.add(spread(~message), 2, first, 0);
  }
};

function open(directory: string) {
  const ignore = () => undefined;
  const replayer = { restore: ignore, replay: ignore, skip: ignore };
  const fixed = { disk: nodeDisk, clock: systemClock, logger: silentLogger, shard: 0, indexerVersion: 1 };
  return openLogStore({ ...fixed, directory, segmentBytes: 16 * MiB, indexer, replayer });
}

/** Appends `count` times, with at most `depth` appends unsynced. Returns the time spent in `append`. */
function drive(store: LogStore, count: number, depth: number, next: (index: number) => Buffer[]) {
  return new Promise<number>((resolve, reject) => {
    const ends: number[] = [];
    let [sent, appendMs] = [0, 0];
    const refill = () => {
      store.markCommitted(store.syncedPosition);
      while (ends[0]! <= store.syncedPosition) ends.shift();
      for (; sent < count && ends.length < depth; ends.push(store.endPosition)) {
        const records = next(sent++);
        const start = performance.now();
        store.append(records, 1);
        appendMs += performance.now() - start;
      }
      if (ends.length === 0) resolve(appendMs);
    };
    store.listen({ synced: refill, failed: reject });
    refill();
  });
}

async function measureAppends(root: string) {
  const shapes = [
    { shape: "1 x 100 B, one at a time", records: 1, size: 100, count: 600, depth: 1 },
    { shape: "8 x 16 KiB, one at a time", records: 8, size: 16_384, count: 300, depth: 1 },
    { shape: "8 x 16 KiB, 32 in flight", records: 8, size: 16_384, count: 600, depth: 32 },
    { shape: "1000 x 150 B, 8 in flight", records: 1000, size: 150, count: 300, depth: 8 },
  ];
  for (const { shape, records, size, count, depth } of shapes) {
    const batch = Array.from({ length: records }, () => Buffer.alloc(size, 1).fill(0, 0, 8));
    const bytes = Buffer.concat(batch);
    const [ratios, rates, costs]: [number[], number[], number[]] = [[], [], []];
    for (let round = 0; round < 5; round++) {
      const directory = fs.mkdtempSync(join(root, "round-"));
      const bare = fs.openSync(join(directory, "bare"), "w");
      let start = performance.now();
      for (let done = 0; done < count; done++) {
        fs.writeSync(bare, bytes);
        fs.fdatasyncSync(bare);
      }
      const bareMs = performance.now() - start;
      fs.closeSync(bare);
      const store = await open(directory);
      start = performance.now();
      const appendMs = await drive(store, count, depth, (index) => {
        for (const [at, record] of batch.entries()) record.writeUInt32LE(index * records + at);
        return batch;
      });
      const storeMs = performance.now() - start;
      await store.close();
      fs.rmSync(directory, { recursive: true });
      ratios.push(bareMs / storeMs);
      rates.push((count / storeMs) * 1000);
      costs.push((appendMs * 1000) / count / records);
    }
    console.log(
      `${shape}: ${median(rates).toFixed(0)} appends/s, ${median(ratios).toFixed(2)} of a bare write and sync loop,`,
      `${median(costs).toFixed(2)} µs a record in append`,
    );
  }
}

/** Stores keyed messages of 160 B, 100 to a record, and dies without closing. */
async function fillAndDie(directory: string, messageCount: number) {
  const store = await open(directory);
  const record = Buffer.alloc(16_000, 1);
  record.writeUInt32LE(100, 4);
  const start = performance.now();
  let snapshotAt = 0;
  const appendMs = await drive(store, messageCount / 100, 64, (index) => {
    if (store.syncedPosition - snapshotAt > 32 * MiB)
      void store.saveSnapshot((snapshotAt = store.syncedPosition), new Map());
    record.writeUInt32LE(index * 100);
    return [record];
  });
  const { user, system } = process.cpuUsage();
  console.log(
    `stored ${((messageCount / (performance.now() - start)) * 1000).toFixed(0)} messages/s;`,
    `a message takes ${((appendMs * 1000) / messageCount).toFixed(2)} µs in append and`,
    `${((user + system) / messageCount).toFixed(2)} µs of CPU in all; peak ${process.resourceUsage().maxRSS >> 10} MiB`,
  );
  process.kill(process.pid, "SIGKILL");
}

async function measureLookups(directory: string, messageCount: number) {
  spawnSync(process.execPath, [...process.execArgv, process.argv[1]!, "fill", String(messageCount), directory], {
    stdio: "inherit",
  });
  const runCount = fs.readdirSync(directory).filter((name) => name.endsWith(".index")).length;
  let start = performance.now();
  const store = await open(directory);
  console.log(
    `opened ${store.segments().length} segments and ${runCount} index files in ${(performance.now() - start).toFixed(0)} ms`,
  );
  store.markCommitted(store.syncedPosition);
  const times: number[] = [];
  for (let done = 0; done < 5000; done++) {
    const message = spread(done + 1) % messageCount;
    start = performance.now();
    const [record] = await store.read(await store.scan({ high: spread(message), low: 1 }, START, 10));
    times.push(performance.now() - start);
    if (!Buffer.isBuffer(record) || record.readUInt32LE(0) !== message - (message % 100))
      throw new Error("a wrong answer");
  }
  console.log(`lookup and read: p50 ${median(times).toFixed(2)} ms, p99 ${times[times.length * 0.99]!.toFixed(2)} ms`);
  start = performance.now();
  for (let done = 0; done < 100_000; done++)
    await store.scan({ high: spread(done % QUEUES), low: 0 }, { major: messageCount, minor: 0 }, 10);
  console.log(`scan at the end of a term: ${((performance.now() - start) / 100).toFixed(1)} µs`);
  console.log(`peak memory ${process.resourceUsage().maxRSS >> 10} MiB`);
  await store.close();
}

const [mode, count = "10000000", given] = process.argv.slice(2);
if (mode === "fill") await fillAndDie(given!, Number(count));
const root = fs.mkdtempSync(join(os.tmpdir(), "gantry-measure-"));
try {
  await (mode === "lookup" ? measureLookups(root, Number(count)) : measureAppends(root));
} finally {
  fs.rmSync(root, { recursive: true });
}
