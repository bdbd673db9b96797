/**
 * A file that says that a replica is complete: it has lost nothing that it once confirmed. A directory that was wiped or
 * replaced by a snapshot lacks the file until it has caught up, and cannot lead until then. The file holds the cluster's
 * id (8 bytes), and a byte that is 1 once the shard has had other replicas.
 */
import { join } from "node:path";
import { GantryError } from "../../common/model/errors.js";
import { Semaphore } from "../../common/util/semaphore.js";
import { type FileFormat, readCheckedFile, writeCheckedFile } from "../../engine/log/disk/checked-file.js";
import type { Disk } from "../../engine/log/disk/disk.js";
import { explainDiskError, fileError } from "../../engine/log/disk/storage-errors.js";

const FORMAT: FileFormat = { kind: "shard-copy", version: 1 };

export class ReplicaMark {
  isComplete: boolean = false;
  replicated: boolean = false;
  /** The other fields mean nothing until this is set. */
  wasRead: boolean = false;
  private readonly path: string;
  private readonly turns: Semaphore = new Semaphore(1);

  constructor(
    private readonly disk: Disk,
    private readonly directory: string,
    private readonly clusterId: string,
  ) {
    this.path = join(directory, "copy");
  }

  /** A damaged mark counts as none. */
  read(): Promise<void> {
    return this.turns.run(async (): Promise<void> => {
      const payload = await readCheckedFile(this.disk, this.path, FORMAT).catch((caught: unknown): undefined => {
        if (caught instanceof GantryError && caught.code === "DATA_DAMAGED") return undefined;
        throw caught;
      });
      this.wasRead = true;
      this.isComplete = payload !== undefined;
      this.replicated = payload?.[8] === 1;
      if (!payload || !this.replicated || Buffer.from(payload).toString("hex", 0, 8) === this.clusterId) return;
      throw fileError(
        "DIRECTORY_UNUSABLE",
        (name) => `The shard in ${name(this.directory)} is a replica from another cluster.`,
        {
          hint: "Put this broker's own files back, or move that folder away.",
        },
      );
    });
  }

  write(replicated: boolean): Promise<void> {
    return this.turns.run(async (): Promise<void> => {
      if (this.isComplete && (this.replicated || !replicated)) return;
      await writeCheckedFile(
        this.disk,
        this.path,
        FORMAT,
        Buffer.from(`${this.clusterId}0${Number(replicated)}`, "hex"),
      );
      this.isComplete = true;
      this.replicated = replicated;
    });
  }

  remove(): Promise<void> {
    return this.turns.run(async (): Promise<void> => {
      this.isComplete = false;
      try {
        await this.disk.remove(this.path);
        await this.disk.syncDirectory(this.directory);
      } catch (caught) {
        throw explainDiskError(caught, this.path);
      }
    });
  }
}
