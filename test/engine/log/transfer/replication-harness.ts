import { basename } from "node:path";
import { expect } from "vitest";
import { silentLogger } from "../../../../src/common/util/logger.js";
import { RangeSet } from "../../../../src/common/util/range-set.js";
import { truncateLog } from "../../../../src/engine/log/transfer/truncate-log.js";
import { openSnapshotTarget } from "../../../../src/engine/log/transfer/snapshot-target.js";
import type { ReplicatedRecord, LogTransfer } from "../../../../src/engine/log/transfer/log-transfer.js";
import { files, getFile, KiB, type Place } from "../harness.js";

export const cut = (place: Place, position: number) =>
  truncateLog({ ...place, logger: silentLogger, shard: 7, indexerVersion: 1 }, position);

export const snapshotTarget = (place: Place) => openSnapshotTarget({ ...place, shard: 7 });

export async function raw(from: LogTransfer, start: number, bytesMax = 1024 * KiB) {
  const bytes = await from.readRaw(start, bytesMax);
  if (typeof bytes === "string") throw new Error(`position ${start} is ${bytes}`);
  return bytes;
}

export async function copyAll(from: LogTransfer, to: LogTransfer, bytesMax?: number) {
  const records: ReplicatedRecord[] = [];
  while (to.endPosition < from.endPosition) {
    for (const copied of to.appendRaw(await raw(from, to.endPosition, bytesMax))) {
      records.push({ ...copied, record: Buffer.from(copied.record) });
    }
  }
  return records;
}

export async function chunksOf(from: LogTransfer, heldPairs: number[] = []) {
  const held = new RangeSet();
  held.addPairs(heldPairs);
  const chunks: Buffer[] = [];
  for await (const chunk of from.snapshotTransfer(held)) chunks.push(chunk);
  return chunks;
}

/** How far two logs are the same, judged by their epochs alone. */
export function sharedEnd(a: LogTransfer, b: LogTransfer) {
  const endOf = (store: LogTransfer, epoch: number) =>
    store.epochStarts().find((start) => start.epoch > epoch)?.position ?? store.endPosition;
  const shared = a.epochStarts().findLast(({ epoch }) => b.epochStarts().some((start) => start.epoch === epoch));
  return shared ? Math.min(endOf(a, shared.epoch), endOf(b, shared.epoch)) : 0;
}

/** Asks each replica in turn. */
export const fetchFrom =
  (...replicas: LogTransfer[]) =>
  async (start: number, end: number) => {
    for (const replica of replicas) {
      const bytes = await replica.readForRepair(start, end);
      if (typeof bytes !== "string") return bytes;
    }
    return undefined;
  };

/** Reads every sealed segment, so that the store knows its damage. */
export async function scrub(store: LogTransfer) {
  for (const { base } of store.segments().slice(0, -1)) for await (const batch of store.readSegment(base)) void batch;
}

export async function segmentFiles(place: Place) {
  const all = new Map<string, Buffer>();
  for (const path of await files(place, ".log")) all.set(basename(path), await getFile(place, path));
  return all;
}

export function expectSameFiles(found: Map<string, Buffer>, expected: Map<string, Buffer>) {
  expect([...found.keys()]).toEqual([...expected.keys()]);
  for (const [name, bytes] of found) {
    const right = expected.get(name)!;
    const firstDifference = bytes.equals(right) ? -1 : bytes.findIndex((byte, at) => byte !== right[at]);
    expect({ name, size: bytes.length, firstDifference }).toEqual({ name, size: right.length, firstDifference: -1 });
  }
}
