import type { Clock } from "../../../common/util/clock.js";
import type { Histogram } from "../../../common/util/histogram.js";
import type { Disk, DiskFile, OpenMode, Urgency } from "./disk.js";
import { wrapDisk, wrapWrites } from "./wrapped-disk.js";

/** The same disk, with the time of each synced write added to `durations`. */
export function timedDisk(disk: Disk, clock: Clock, durations: Histogram): Disk {
  const timed = async (write: () => Promise<void>): Promise<void> => {
    const startedMs = clock.monotonicMs();
    await write();
    durations.add(clock.monotonicMs() - startedMs);
  };
  const open = async (path: string, mode: OpenMode, urgency?: Urgency): Promise<DiskFile> => {
    const file = await disk.open(path, mode, urgency);
    return mode === "durable" ? wrapWrites(file, timed) : file;
  };
  return wrapDisk(disk, { open });
}
