/** Refusals of a data directory that belongs to another kind of process. */
import type { Identity } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import type { Disk } from "../../engine/log/disk/disk.js";
import { quotePath } from "../../engine/log/disk/storage-errors.js";
import { MOVED_METADATA } from "./data-directory.js";

export function wrongDirectory(data: string, belongsTo: string, hint: string): GantryError {
  return new GantryError("DIRECTORY_UNUSABLE", `${quotePath(data)} is the data directory of ${belongsTo}.`, { hint });
}

export function refuseMoved(data: string, identity: Identity | undefined): void {
  if (!identity?.movedTo) return;
  const asBroker = identity.joined ? `, and this directory with gantry broker --name ${identity.broker}` : "";
  throw new GantryError(
    "DIRECTORY_UNUSABLE",
    `The metadata of ${quotePath(data)} has been moved to ${identity.movedTo}.`,
    { hint: `Start name servers with gantry nameserver --etcd${asBroker}.` },
  );
}

/**
 * A damaged identity file gets deleted, and with it the record of the move. Metadata that was rebuilt here would then
 * conflict with the metadata in etcd.
 */
export async function refuseMovedWithoutIdentity(disk: Disk, data: string): Promise<void> {
  const names = await disk.list(data);
  if (names.includes("identity") || !names.includes(MOVED_METADATA)) return;
  throw new GantryError("DIRECTORY_UNUSABLE", `The metadata of ${quotePath(data)} has been moved to etcd.`, {
    hint: "Start name servers with gantry nameserver --etcd, and this directory, if it has shards, with gantry broker.",
  });
}

export function refuseAllButNameServer(data: string, identity: Identity | undefined): void {
  refuseMoved(data, identity);
  if (!identity?.broker) return;
  throw wrongDirectory(data, `broker ${quote(identity.broker)}`, "Choose a name server's with --data, or a new one.");
}
