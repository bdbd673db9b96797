import type { Disk, DiskFile, Urgency } from "./disk.js";

/** The same disk, with some of its methods replaced. */
export function wrapDisk(disk: Disk, replaced: Partial<Disk>): Disk {
  return {
    open: disk.open.bind(disk),
    size: disk.size.bind(disk),
    sizes: disk.sizes,
    list: disk.list.bind(disk),
    makeDirectory: disk.makeDirectory.bind(disk),
    rename: disk.rename.bind(disk),
    remove: disk.remove.bind(disk),
    removeDirectory: disk.removeDirectory.bind(disk),
    syncDirectory: disk.syncDirectory.bind(disk),
    freeBytes: disk.freeBytes.bind(disk),
    freeFiles: disk.freeFiles.bind(disk),
    reserveRoom: disk.reserveRoom,
    ...replaced,
  };
}

/** The same file, with each write run by `around`. */
export function wrapWrites(
  file: DiskFile,
  around: (write: () => Promise<void>, urgency: Urgency) => Promise<void>,
): DiskFile {
  return {
    read: file.read.bind(file),
    write: (chunks: readonly Uint8Array[], offset: number, urgency: Urgency = "essential") =>
      around(() => file.write(chunks, offset, urgency), urgency),
    truncate: file.truncate.bind(file),
    sync: file.sync.bind(file),
    close: file.close.bind(file),
  };
}
