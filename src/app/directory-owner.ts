/** Refusals of a data directory that belongs to another kind of process. */
import type { Identity } from "../../gen/gantry/store/v1/metadata_pb.js";
import { GantryError, quote } from "../model/errors.js";
import { quotePath } from "../storage/storage-errors.js";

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

export function refuseAllButNameServer(data: string, identity: Identity | undefined): void {
  refuseMoved(data, identity);
  if (!identity?.broker) return;
  throw wrongDirectory(data, `broker ${quote(identity.broker)}`, "Choose a name server's with --data, or a new one.");
}
