import { GantryError } from "../../../common/model/errors.js";
import { type FileFormat, readCheckedFile } from "../disk/checked-file.js";
import type { EpochStart } from "../segments/epochs.js";
import type { SnapshotSections } from "../log-store.js";
import { decodeFields, encodeFields, NUMBER_BYTES } from "../disk/numbers.js";
import type { ShardDirectory } from "../shard-directory.js";
import { wrongShard } from "../disk/storage-errors.js";

export const SNAPSHOT_FORMAT: FileFormat = { kind: "snapshot", version: 1 };

const HEAD_FIELDS = ["shard", "position", "epochCount", "sectionCount"] as const;
const EPOCH_FIELDS = ["epoch", "position"] as const;
const SECTION_FIELDS = ["nameBytes", "contentBytes"] as const;

export interface Snapshot {
  readonly position: number;
  readonly epochs: readonly EpochStart[];
  readonly sections: SnapshotSections;
}

/** In parts, since a section may be too large to copy lightly. */
export function encodeSnapshot(shard: number, { position, epochs, sections }: Snapshot): Uint8Array[] {
  const parts: Uint8Array[] = [
    encodeFields(HEAD_FIELDS, { shard, position, epochCount: epochs.length, sectionCount: sections.size }),
  ];
  for (const start of epochs) parts.push(encodeFields(EPOCH_FIELDS, start));
  for (const [text, content] of sections) {
    const name = Buffer.from(text);
    parts.push(encodeFields(SECTION_FIELDS, { nameBytes: name.length, contentBytes: content.length }), name, content);
  }
  return parts;
}

/** Undefined if the file is absent or damaged. */
export async function readSnapshot(directory: ShardDirectory, path: string): Promise<Snapshot | undefined> {
  const payload = await readCheckedFile(directory.disk, path, SNAPSHOT_FORMAT).catch((caught: unknown): undefined => {
    if (caught instanceof GantryError && caught.code === "DATA_DAMAGED") return undefined;
    throw caught;
  });
  const head = decodeFields(HEAD_FIELDS, payload);
  if (!payload || !head) return undefined;
  if (head.shard !== directory.shard) throw wrongShard(path, head.shard, directory.shard);
  let at = HEAD_FIELDS.length * NUMBER_BYTES;
  const epochs: EpochStart[] = [];
  for (let count = 0; count < head.epochCount; count++, at += EPOCH_FIELDS.length * NUMBER_BYTES) {
    const start = decodeFields(EPOCH_FIELDS, payload, at);
    if (!start) return undefined;
    epochs.push(start);
  }
  const sections = new Map<string, Uint8Array>();
  for (let count = 0; count < head.sectionCount; count++) {
    const sizes = decodeFields(SECTION_FIELDS, payload, at);
    if (!sizes) return undefined;
    const name = at + SECTION_FIELDS.length * NUMBER_BYTES;
    const content = name + sizes.nameBytes;
    at = content + sizes.contentBytes;
    if (at > payload.length) return undefined;
    sections.set(payload.toString("utf8", name, content), payload.subarray(content, at));
  }
  return at === payload.length ? { position: head.position, epochs, sections } : undefined;
}
