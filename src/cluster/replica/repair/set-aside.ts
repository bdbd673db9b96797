import { join } from "node:path";
import type { Disk } from "../../../engine/log/disk/disk.js";
import { explainDiskError } from "../../../engine/log/disk/storage-errors.js";

/** Empties a shard's directory into one beside it, which holds only the latest such. Returns its path. */
export async function setShardAside(disk: Disk, directory: string, ending: string = "damaged"): Promise<string> {
  const aside = `${directory}.${ending}`;
  try {
    await disk.makeDirectory(aside);
    for (const name of await disk.list(aside)) await disk.remove(join(aside, name));
    for (const name of await disk.list(directory)) await disk.rename(join(directory, name), join(aside, name));
    await disk.syncDirectory(aside);
    await disk.syncDirectory(directory);
  } catch (caught) {
    throw explainDiskError(caught, aside);
  }
  return aside;
}
