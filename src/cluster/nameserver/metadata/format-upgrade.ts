/** Raises the cluster's stored format version, and keeps out the nodes that do not know it. */
import { GantryError } from "../../../common/model/errors.js";
import { FORMAT_VERSION } from "../../../common/model/cluster/format-version.js";
import type { Catalog } from "../store/catalog.js";
import type { Decision, Metadata } from "./metadata.js";

/** A broker that is down counts with what it last reported, since it may come back as it was. */
export function mayRaiseFormat({ catalog, nameServers }: Pick<Metadata, "catalog" | "nameServers">): boolean {
  if (!catalog.cluster || catalog.allowsFormat(FORMAT_VERSION)) return false;
  const brokers = [...catalog.brokers.values()].filter(({ removed }) => !removed);
  return [...brokers, ...nameServers].every(({ protocol }): boolean => protocol >= FORMAT_VERSION);
}

/**
 * Returns whether the version rose. `markDirectory` runs first, so that an older release never opens an upgraded store:
 * it would not see the version, and would admit other nodes of the older release.
 */
export async function raiseFormat(metadata: Metadata, markDirectory?: () => Promise<void>): Promise<boolean> {
  if (!mayRaiseFormat(metadata)) return false;
  await markDirectory?.();
  return metadata.change((catalog: Catalog): Decision<boolean> => {
    if (!mayRaiseFormat({ catalog, nameServers: metadata.nameServers })) return { result: false };
    return { result: true, put: [{ ...catalog.cluster!, formatVersion: FORMAT_VERSION }] };
  });
}

/** Undefined if a node that knows versions up to `newest` may be in the cluster. */
export function formatRefusal({ formatVersion }: Catalog, newest: number, caller: string): GantryError | undefined {
  if (newest >= formatVersion) return undefined;
  return new GantryError(
    "PROTOCOL_UNSUPPORTED",
    `The cluster stores format version ${formatVersion}, and ${caller} knows only version ${newest}.`,
    { hint: `Upgrade ${caller}. A cluster cannot go back to an earlier format.` },
  );
}
