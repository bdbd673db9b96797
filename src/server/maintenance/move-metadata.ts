/**
 * Moves a name server's metadata from its file to etcd. The file and etcd are never both in use, and an interrupted
 * move can be run again.
 */
import { join, resolve } from "node:path";
import type { Identity } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { systemClock } from "../../common/util/clock.js";
import { GantryError } from "../../common/model/errors.js";
import { Catalog } from "../../cluster/nameserver/store/catalog.js";
import { type MetadataFile, readMetadataFile } from "../../cluster/nameserver/store/file-store.js";
import { listUnlessDamaged, REBUILD_HINT, type StoreEntry } from "../../cluster/nameserver/store/store.js";
import { lockDirectory } from "../../engine/log/disk/directory-lock.js";
import { nodeDisk as disk } from "../../engine/log/disk/node-disk.js";
import { explainDiskError, quotePath } from "../../engine/log/disk/storage-errors.js";
import { metadataPath, MOVED_METADATA, readIdentity, writeIdentity } from "../data/data-directory.js";
import { checkEtcdCarriesPrincipals, seizeEtcdStore } from "../node/etcd-access.js";
import { DEFAULT_ETCD_PREFIX } from "../config/config-settings.js";
import type { EtcdSettings } from "../config/etcd-settings.js";

export interface Moved {
  /** The broker that the directory now belongs to. Undefined for a name server's directory. */
  readonly broker: string | undefined;
  readonly keys: number;
}

function refusal(reason: string, hint: string): GantryError {
  return new GantryError("DIRECTORY_UNUSABLE", reason, { hint });
}

async function readSource(data: string, identity: Identity): Promise<MetadataFile> {
  const path = metadataPath(data);
  const file = await readMetadataFile(disk, path);
  if (!file && identity.movedTo !== "")
    throw refusal(`The metadata of ${quotePath(data)} has been moved already, to ${identity.movedTo}.`, REBUILD_HINT);
  if (!file && identity.joined)
    throw refusal(`${quotePath(data)} is the data directory of a broker.`, "Give the name server's with --data.");
  const isOwn = file && new Catalog([...file.entries.values()]).cluster?.id === identity.clusterId;
  // A lone name server has no shards to repair a torn file from. The brokers will report what it lacks.
  if (isOwn && (file.intact || identity.broker === "")) return file;
  throw refusal(
    `The file ${quotePath(path)} is missing, damaged or from another cluster.`,
    "Start the server on this directory once more, stop it, and try again.",
  );
}

/**
 * The identity file records the move before etcd is written, so the file and etcd are never both in use. If the move is
 * interrupted at any point, it can be run again.
 */
async function move(data: string, identity: Identity, settings: EtcdSettings): Promise<Moved> {
  const file = await readSource(data, identity);
  if (new Catalog([...file.entries.values()]).principals.size > 0) await checkEtcdCarriesPrincipals(settings);
  const movedTo = `etcd at ${settings.etcd.join(",")} under ${settings.etcdPrefix ?? DEFAULT_ETCD_PREFIX}`;
  const { store, release } = await seizeEtcdStore(settings, systemClock);
  try {
    const there = new Catalog(await (identity.movedTo === "" ? store.list() : listUnlessDamaged(store)));
    const isThere = there.cluster?.id === identity.clusterId;
    if (isThere ? identity.movedTo === "" : there.brokers.size > 0) {
      const what = isThere ? "this cluster's metadata already, and this file is an old copy" : "another cluster";
      throw new GantryError("INVALID_ARGUMENT", `The ${movedTo} holds ${what}.`, {
        hint: "Nothing was changed. Check --data, and give each cluster its own --etcd-prefix.",
      });
    }
    await writeIdentity(disk, data, { ...identity, movedTo, joined: identity.broker !== "" });
    const values = new Map([...file.entries.values()].map(({ key, value }: StoreEntry) => [key, value]));
    if (!isThere) await store.replace(values, file.revision);
  } finally {
    await release();
  }
  const path = metadataPath(data);
  try {
    await disk.rename(path, join(data, MOVED_METADATA));
    await disk.syncDirectory(data);
  } catch (caught) {
    throw explainDiskError(caught, path);
  }
  return { broker: identity.broker || undefined, keys: file.entries.size };
}

/** Moves the metadata of a stopped `gantry serve` or name server to etcd. */
export async function moveMetadata(directory: string, settings: EtcdSettings): Promise<Moved> {
  const data = resolve(directory);
  if (!(await readIdentity(disk, data)))
    throw refusal(`${quotePath(data)} is not a Gantry data directory.`, "Give the name server's with --data.");
  const lock = await lockDirectory(data);
  try {
    return await move(data, (await readIdentity(disk, data))!, settings);
  } finally {
    await lock.release();
  }
}
