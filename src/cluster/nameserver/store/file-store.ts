/**
 * The file is a series of checked envelopes, each holding one StoreChange. The first has every entry; each later one is
 * a change that was appended and synced. Once the changes outweigh the first, the file is rewritten, so a change
 * costs the same however many entries there are.
 */
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { StoreChangeSchema } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import {
  decodeChecked,
  encodeChecked,
  type FileFormat,
  writeCheckedFile,
} from "../../../engine/log/disk/checked-file.js";
import { type Disk, type DiskFile, isDiskFull, readWholeFile, withFile } from "../../../engine/log/disk/disk.js";
import { explainDiskError } from "../../../engine/log/disk/storage-errors.js";
import { isPrincipalKey } from "../metadata/principals.js";
import { toWireWrites } from "./store-change.js";
import type { Store, StoreChange, StoreEntry } from "./store.js";

const FORMAT: FileFormat = { kind: "metadata", version: 1 };
const APPENDED_BYTES_MIN = 64 * 1024;

const DAMAGED_SUFFIX = ".damaged";

export interface MetadataFile {
  readonly entries: Map<string, StoreEntry>;
  readonly revision: number;
  readonly bytes: Buffer;
  /** The entries come from this many of its bytes. */
  readonly intactBytes: number;
  /** False if the file is empty, or if bytes that fail their check follow: a torn change, or damage. */
  readonly intact: boolean;
}

/** Changes nothing. Undefined if the file is absent. Throws FORMAT_UNSUPPORTED. */
export async function readMetadataFile(disk: Disk, path: string): Promise<MetadataFile | undefined> {
  const bytes = await readWholeFile(disk, path).catch((caught: unknown): never => {
    throw explainDiskError(caught, path);
  });
  if (!bytes) return undefined;
  const entries = new Map<string, StoreEntry>();
  let revision = 0;
  let intactBytes = 0;
  for (;;) {
    const payload = decodeChecked(bytes.subarray(intactBytes), FORMAT, path);
    if (!payload) break;
    const change = fromBinary(StoreChangeSchema, payload);
    revision = Number(change.revision);
    for (const key of change.deletes) entries.delete(key);
    for (const { key, value } of change.puts) entries.set(key, { key, value, revision });
    intactBytes = payload.byteOffset + payload.length - bytes.byteOffset;
  }
  return { entries, revision, bytes, intactBytes, intact: intactBytes > 0 && intactBytes === bytes.length };
}

function encodeChange(revision: number, writes: Iterable<readonly [string, Uint8Array | undefined]>): Uint8Array {
  return toBinary(
    StoreChangeSchema,
    create(StoreChangeSchema, { revision: BigInt(revision), ...toWireWrites(writes) }),
  );
}

class FileStore implements Store {
  revision: number;
  private readonly entries: Map<string, StoreEntry>;
  private readonly turns: Semaphore = new Semaphore(1);
  /** 0 while its end cannot be trusted. */
  private sizeBytes: number;
  /** The size at which the file is rewritten. The first change after a start does that too. */
  private rewriteAtBytes: number = 0;
  private closed: boolean = false;

  constructor(
    private readonly disk: Disk,
    private readonly path: string,
    file: MetadataFile | undefined,
  ) {
    this.entries = file?.entries ?? new Map<string, StoreEntry>();
    this.revision = file?.revision ?? 0;
    this.sizeBytes = file?.intact ? file.intactBytes : 0;
  }

  list(): Promise<StoreEntry[]> {
    return Promise.resolve([...this.entries.values()]);
  }

  commit({ expected, writes }: StoreChange): Promise<number | undefined> {
    return this.turns.run(async (): Promise<number | undefined> => {
      if (this.closed) throw new GantryError("UNAVAILABLE", "The name server has stopped.", { retryable: true });
      for (const [key, revision] of expected) if ((this.entries.get(key)?.revision ?? 0) !== revision) return undefined;
      if (this.sizeBytes >= this.rewriteAtBytes) await this.compact();
      await this.append(encodeChecked(FORMAT, encodeChange(this.revision + 1, writes)));
      const revision = ++this.revision;
      for (const [key, value] of writes) {
        if (value) this.entries.set(key, { key, value, revision });
        else this.entries.delete(key);
      }
      // Damage loses the end of the file, which must not undo a revocation. The change stands even if this fails.
      if ([...writes.keys()].some(isPrincipalKey)) await this.compact().catch((): void => undefined);
      return revision;
    });
  }

  replace(values: ReadonlyMap<string, Uint8Array>, revision: number): Promise<void> {
    return this.turns.run(async (): Promise<void> => {
      this.rewriteAtBytes = 0;
      await writeCheckedFile(this.disk, this.path, FORMAT, encodeChange(revision, values));
      this.revision = revision;
      this.entries.clear();
      for (const [key, value] of values) this.entries.set(key, { key, value, revision });
    });
  }

  /** The directory's lock keeps any other name server out. */
  confirm(): Promise<void> {
    return Promise.resolve();
  }

  close(): Promise<void> {
    return this.turns.run((): Promise<void> => Promise.resolve(void (this.closed = true)));
  }

  private async append(frame: Buffer): Promise<void> {
    try {
      await withFile(this.disk, this.path, "durable", (file: DiskFile) => file.write([frame], this.sizeBytes));
      this.sizeBytes += frame.length;
    } catch (caught) {
      // The change may be on disk all the same. Rewriting the file takes it out for certain.
      const outcomeUnknown = await this.rewrite().then(
        (): boolean => false,
        (): boolean => true,
      );
      const { code, reason, hint, retryable } = GantryError.from(explainDiskError(caught, this.path));
      throw new GantryError(code, reason, { hint, retryable, outcomeUnknown, cause: caught });
    }
  }

  /** A full disk may have room for a change, though not for a second copy of the file. */
  private async compact(): Promise<void> {
    const { sizeBytes } = this;
    try {
      await this.rewrite();
    } catch (caught) {
      // After a failure past the rename, this is another file.
      if (sizeBytes === 0 || !isDiskFull(caught) || (await this.disk.size(this.path)) !== sizeBytes) throw caught;
      this.sizeBytes = sizeBytes;
      this.rewriteAtBytes = sizeBytes + APPENDED_BYTES_MIN;
    }
  }

  private async rewrite(): Promise<void> {
    this.sizeBytes = this.rewriteAtBytes = 0;
    const writes = [...this.entries.values()].map(({ key, value }: StoreEntry) => [key, value] as const);
    await writeCheckedFile(this.disk, this.path, FORMAT, encodeChange(this.revision, writes));
    this.sizeBytes = await this.disk.size(this.path).catch((caught: unknown): never => {
      throw explainDiskError(caught, this.path);
    });
    this.rewriteAtBytes = this.sizeBytes + Math.max(this.sizeBytes, APPENDED_BYTES_MIN);
  }
}

/** Takes the intact part of a damaged file, and keeps a copy of the file. The caller restores the rest. */
export async function openFileStore(disk: Disk, path: string, logger: Logger): Promise<Store> {
  const file = await readMetadataFile(disk, path);
  if (file && !file.intact) {
    const copy = path + DAMAGED_SUFFIX;
    await withFile(disk, copy, "replace", (target: DiskFile) => target.write([file.bytes], 0)).catch(
      (caught: unknown): never => {
        throw explainDiskError(caught, copy);
      },
    );
    logger.warn(
      { file: path, copy, intactBytes: file.intactBytes, sizeBytes: file.bytes.length },
      "The metadata file is torn or damaged; what it lacks is rebuilt from the shards",
    );
  }
  return new FileStore(disk, path, file);
}
