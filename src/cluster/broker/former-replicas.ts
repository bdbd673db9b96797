import { join } from "node:path";
import type { ShardRecord } from "../../../gen/gantry/store/v1/metadata_pb.js";
import type { Timer } from "../../common/util/clock.js";
import { replaceLog } from "../../engine/log/transfer/installing.js";
import { isAbsent } from "../../engine/log/disk/disk.js";
import { ShardDirectory } from "../../engine/log/shard-directory.js";
import type { BrokerOptions } from "./broker.js";
import { ReplicaMark } from "../replica/replica-mark.js";

const RETRY_MS = 1000;

/**
 * Closes the copies that a broker no longer holds. It deletes one only when the shard's record says so by name and its
 * leader is up: metadata that is missing or old is never a reason to delete messages.
 */
export class FormerReplicas {
  private readonly options: BrokerOptions;
  private readonly finished: () => void;
  private readonly work: Map<number, Promise<void>> = new Map();
  /** After a failure, the shard is left alone for a while. */
  private readonly resting: Map<number, Timer> = new Map();
  private closed: boolean = false;

  /** `finished` says that a shard's directory is free again. */
  constructor(options: BrokerOptions, finished: () => void) {
    this.options = options;
    this.finished = finished;
  }

  isBusy(shard: number): boolean {
    return this.work.has(shard);
  }

  release(shard: number, closing: Promise<void>): void {
    this.track(shard, closing);
  }

  review({ id, former, leader }: ShardRecord): void {
    const { name, nameServer } = this.options;
    if (this.closed || this.isBusy(id) || this.resting.has(id)) return;
    if (former.includes(name) && nameServer.broker(leader)?.live) this.track(id, this.delete(id));
  }

  async close(): Promise<void> {
    this.closed = true;
    for (const timer of this.resting.values()) timer.cancel();
    await Promise.all(this.work.values());
  }

  private track(shard: number, work: Promise<void>): void {
    const { clock, logger } = this.options;
    const failed = (err: unknown): void => {
      logger.warn({ shard, err }, "A copy that has moved away is not cleared up yet");
      const retry = (): void => {
        this.resting.delete(shard);
        this.finished();
      };
      if (!this.closed) this.resting.set(shard, clock.after(RETRY_MS, retry));
    };
    const done = (): void => {
      this.work.delete(shard);
      if (!this.closed) this.finished();
    };
    this.work.set(shard, work.catch(failed).then(done));
  }

  /** A crash on the way leaves a copy that cannot lead, with its whole log or an empty one. */
  private async delete(shard: number): Promise<void> {
    const { name, clusterId, nameServer, disk, logger } = this.options;
    const directory = this.options.shardDirectory(shard);
    const names = await disk.list(directory).catch((caught: unknown): string[] => {
      if (isAbsent(caught)) return [];
      throw caught;
    });
    if (names.length > 0) {
      await new ReplicaMark(disk, directory, clusterId).remove();
      await replaceLog(new ShardDirectory(disk, directory, shard), (): Promise<void> => Promise.resolve());
      for (const file of await disk.list(directory)) await disk.remove(join(directory, file));
      await disk.syncDirectory(directory);
      logger.info({ shard }, "A copy that has moved away was deleted");
    }
    // A folder that is a link or a mount point stays, and does no harm.
    await disk.removeDirectory(directory).catch((err: unknown): void => logger.debug({ shard, err }, "A folder stays"));
    await nameServer.changes.confirmDeleted(shard, name);
  }
}
