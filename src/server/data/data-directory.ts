/** The layout of a data directory, and its identity file, which says whose directory it is. */
import { join } from "node:path";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { type Identity, IdentitySchema } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { FORMAT_VERSION, formatVersionOf } from "../../common/model/cluster/format-version.js";
import { randomId, SHARD_ID_MAX } from "../../common/model/ids.js";
import { type FileFormat, readCheckedFile, writeCheckedFile } from "../../engine/log/disk/checked-file.js";
import { type Disk, errorCode, isAbsent } from "../../engine/log/disk/disk.js";
import { quotePath } from "../../engine/log/disk/storage-errors.js";

/**
 * The identity file is written with the cluster's format version, so a release that does not know that version refuses
 * the directory.
 */
const IDENTITY_FORMAT: FileFormat = { kind: "identity", version: FORMAT_VERSION, oldest: 1 };

/** What Gantry itself keeps here, and what systems put into a new volume or folder. */
const EXPECTED_NAME =
  /^(identity(\.tmp)?|metadata(\.tmp|\.damaged|\.moved)?|shards|workers|reserve(\.tmp|-files)?|repair-[\dT-]+Z|lock(-[0-9a-f]{8}\.sock)?|lost\+found|\.DS_Store|\.gitkeep|\.gitignore|\.keep|\.snapshots?)$/;

/** A shard's folder, or one that a replica was set aside in. */
const EXPECTED_SHARD_NAME = /^((0|[1-9]\d{0,4})(\.damaged|\.superseded-\d+-\d+)?|\..*)$/;

/** What `metadata` is renamed to once etcd has taken its place. */
export const MOVED_METADATA = "metadata.moved";

/** Marks the folder of a backup until it is complete. */
export const UNFINISHED_BACKUP = "unfinished-backup";

/** The same for a folder that is being restored to. */
export const UNFINISHED_RESTORE = "unfinished-restore";

export function identityPath(data: string): string {
  return join(data, "identity");
}

export function metadataPath(data: string): string {
  return join(data, "metadata");
}

export function shardDirectory(data: string, id: number): string {
  return join(data, "shards", String(id));
}

/** What the workers of a broker with several cores keep beside the shards. Nothing in it needs a backup. */
export function workersDirectory(data: string): string {
  return join(data, "workers");
}

function isShardName(name: string): boolean {
  return /^(0|[1-9]\d{0,4})$/.test(name) && Number(name) <= SHARD_ID_MAX;
}

function unusable(data: string, caught: unknown): GantryError {
  const reasons: Record<string, string> = {
    ENOTDIR: "it is a file, or lies under one",
    EEXIST: "it is a file",
    EACCES: "this user may not write there",
    EPERM: "this user may not write there",
    EROFS: "its file system is read-only",
    ENOSPC: "its disk is full",
  };
  const why = reasons[errorCode(caught) ?? ""] ?? errorCode(caught) ?? String(caught);
  return new GantryError("DIRECTORY_UNUSABLE", `Cannot use ${quotePath(data)} as the data directory: ${why}.`, {
    hint: "Fix that, or choose another with --data.",
    cause: caught,
  });
}

export function noData(data: string): GantryError {
  return new GantryError("DIRECTORY_UNUSABLE", `There is no Gantry data in ${quotePath(data)}.`, {
    hint: "Give --data the directory that the server was started with.",
  });
}

async function namesIn(disk: Disk, data: string, directory: string): Promise<string[]> {
  try {
    return await disk.list(directory);
  } catch (caught) {
    if (isAbsent(caught)) return [];
    throw unusable(data, caught);
  }
}

/** The shards that have a folder, by rising id. */
export async function listShardIds(disk: Disk, data: string): Promise<number[]> {
  const names = await namesIn(disk, data, join(data, "shards"));
  return names
    .filter(isShardName)
    .map(Number)
    .sort((a: number, b: number): number => a - b);
}

/** Undefined if the file is absent. Throws DATA_DAMAGED or FORMAT_UNSUPPORTED. */
export async function readIdentity(disk: Disk, data: string): Promise<Identity | undefined> {
  try {
    const payload = await readCheckedFile(disk, identityPath(data), IDENTITY_FORMAT);
    return payload && fromBinary(IdentitySchema, payload);
  } catch (caught) {
    if (!(caught instanceof GantryError) || caught.code !== "DATA_DAMAGED") throw caught;
    throw new GantryError("DATA_DAMAGED", caught.localReason ?? caught.reason, {
      hint: "Restore it from a backup, or delete it to have a new one written. No message is lost either way.",
    });
  }
}

export async function writeIdentity(
  disk: Disk,
  data: string,
  fields: Partial<Omit<Identity, "$typeName" | "$unknown">>,
): Promise<Identity> {
  const identity = create(IdentitySchema, { directoryId: randomId(), ...fields });
  const format = { ...IDENTITY_FORMAT, version: formatVersionOf(identity) };
  await writeCheckedFile(disk, identityPath(data), format, toBinary(IdentitySchema, identity));
  return identity;
}

/** Keeps releases that do not know `formatVersion` out of the directory. Calls must not overlap. */
export async function markFormat(disk: Disk, data: string, formatVersion: number): Promise<void> {
  const identity = await readIdentity(disk, data);
  if (identity && formatVersionOf(identity) < formatVersion)
    await writeIdentity(disk, data, { ...identity, formatVersion });
}

/** Creates the directory if it is absent. One that holds someone else's files, or a newer format, is left untouched. */
export async function prepareDirectory(disk: Disk, data: string): Promise<void> {
  const names = await namesIn(disk, data, data);
  if (names.includes("identity")) return void (await readIdentity(disk, data));
  const inShards = names.includes("shards") ? await namesIn(disk, data, join(data, "shards")) : [];
  const foreign =
    names.find((name: string): boolean => !EXPECTED_NAME.test(name)) ??
    inShards.find((name: string): boolean => !EXPECTED_SHARD_NAME.test(name));
  if (foreign !== undefined) {
    const reason = `${quotePath(data)} is not a Gantry data directory: it holds other files, such as ${quote(foreign)}.`;
    throw new GantryError("DIRECTORY_UNUSABLE", reason, { hint: "Choose a new or empty folder with --data." });
  }
  await makeDirectory(disk, data, data);
}

/** Creates `directory`, which is the data directory or lies in it. */
export async function makeDirectory(disk: Disk, data: string, directory: string): Promise<void> {
  await disk.makeDirectory(directory).catch((caught: unknown): never => {
    throw unusable(data, caught);
  });
}
