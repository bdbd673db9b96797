// Measures copying between two stores, on real files: npx tsx test/engine/log/transfer/replication-measure.ts
import fs from "node:fs";
import os from "node:os";
import { join } from "node:path";
import { systemClock } from "../../../../src/common/util/clock.js";
import { silentLogger } from "../../../../src/common/util/logger.js";
import type { Indexer } from "../../../../src/engine/log/log-store.js";
import { nodeDisk } from "../../../../src/engine/log/disk/node-disk.js";
import { openLogStore } from "../../../../src/engine/log/open-log-store.js";

const MiB = 2 ** 20;
const median = (values: number[]) => values.sort((a, b) => a - b)[values.length >> 1]!;
const indexer: Indexer = (record, terms) => terms.add(0, 0, record.readUInt32LE(0), 0);

function open(directory: string) {
  const ignore = () => undefined;
  const replayer = { restore: ignore, replay: ignore, skip: ignore };
  const fixed = { disk: nodeDisk, clock: systemClock, logger: silentLogger, shard: 0, indexerVersion: 1 };
  return openLogStore({ ...fixed, directory, segmentBytes: 16 * MiB, indexer, replayer });
}

/** The time that copying holds the event loop, beside that of the appends which it copies. */
async function measureCopying(root: string) {
  for (const [size, perAppend, count] of [
    [100, 1, 20_000],
    [150, 1000, 300],
    [16_384, 8, 600],
  ] as const) {
    const [leader, follower] = [await open(join(root, `a${size}`)), await open(join(root, `b${size}`))];
    const batch = Array.from({ length: perAppend }, () => Buffer.alloc(size));
    const costs = { append: [] as number[], readRaw: [] as number[], appendRaw: [] as number[] };
    for (let done = 0; done < count; done++) {
      const start = performance.now();
      leader.append(batch, 1);
      const appended = performance.now();
      const reading = leader.readRaw(follower.endPosition, MiB);
      costs.readRaw.push(performance.now() - appended);
      const bytes = (await reading) as Buffer;
      const read = performance.now();
      follower.appendRaw(bytes);
      costs.appendRaw.push(performance.now() - read);
      costs.append.push(appended - start);
      await new Promise((resolve) => setImmediate(resolve));
    }
    const figures = Object.entries(costs).map(([name, ms]) => `${name} ${(median(ms) * 1000).toFixed(1)} µs`);
    console.log(`${perAppend} x ${size} B: ${figures.join(", ")}`);
    await Promise.all([leader.close(), follower.close()]);
  }
}

const root = fs.mkdtempSync(join(os.tmpdir(), "gantry-measure-"));
try {
  await measureCopying(root);
} finally {
  fs.rmSync(root, { recursive: true });
}
