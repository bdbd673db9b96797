import type { Clock } from "../model/clock.js";
import type { Durations } from "../model/durations.js";
import type { Disk, DiskFile, OpenMode } from "./disk.js";

/** The same disk, with the time of each synced write added to `durations`. */
export function timedDisk(disk: Disk, clock: Clock, durations: Durations): Disk {
  const open = async (path: string, mode: OpenMode): Promise<DiskFile> => {
    const file = await disk.open(path, mode);
    if (mode !== "durable") return file;
    const write = async (chunks: readonly Uint8Array[], offset: number): Promise<void> => {
      const startedMs = clock.monotonicMs();
      await file.write(chunks, offset);
      durations.add(clock.monotonicMs() - startedMs);
    };
    return overriding(file, { write });
  };
  return overriding(disk, { open });
}

function overriding<Target extends object>(target: Target, methods: Partial<Target>): Target {
  return new Proxy(target, {
    get(_: Target, name: string | symbol): unknown {
      const member = methods[name as keyof Target] ?? target[name as keyof Target];
      return typeof member === "function" ? member.bind(target) : member;
    },
  });
}
