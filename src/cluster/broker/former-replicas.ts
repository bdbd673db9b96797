/**
 * Closes the replicas that a broker no longer holds. It deletes one only when the shard's record says so by name and the
 * shard's leader is up. Metadata that is missing or old is never a reason to delete messages.
 */
import { join } from "node:path";
import type { ShardRecord } from "../../../gen/gantry/store/v1/metadata_pb.js";
import type { Timer } from "../../common/util/clock.js";
import { invariant } from "../../common/model/errors.js";
import { isAbsent } from "../../engine/log/disk/disk.js";
import { ShardDirectory } from "../../engine/log/shard-directory.js";
import type { NameServer } from "../nameserver/name-server.js";
import { deleteLog } from "../replica/log-changes.js";
import type { ReplicaContext } from "../replica/replica-context.js";
import { ReplicaMark } from "../replica/replica-mark.js";

const RETRY_MS = 1000;

interface Options extends Pick<ReplicaContext, "disk" | "clock" | "logger"> {
  readonly name: string;
  readonly clusterId: string;
  readonly nameServer: Pick<NameServer, "broker" | "changes">;
  shardDirectory(id: number): string;
}

export class FormerReplicas {
  private readonly work: Map<number, Promise<void>> = new Map();
  /** After a failure, a shard is left alone until its timer fires. */
  private readonly retries: Map<number, Timer> = new Map();
  private closed: boolean = false;

  /** `finished` says that a shard's directory is free again. */
  constructor(
    private readonly options: Options,
    private readonly finished: () => void,
  ) {}

  isBusy(shard: number): boolean {
    return this.work.has(shard);
  }

  release(shard: number, closing: Promise<void>): void {
    this.track(shard, closing);
  }

  review({ id, former, leader, replicas }: ShardRecord): void {
    const { name, nameServer } = this.options;
    if (this.closed || this.isBusy(id) || this.retries.has(id)) return;
    const hasMoved = former.includes(name) && !replicas.includes(name);
    if (hasMoved && nameServer.broker(leader)?.live) this.track(id, this.delete(id));
  }

  async close(): Promise<void> {
    this.closed = true;
    for (const timer of this.retries.values()) timer.cancel();
    await Promise.all(this.work.values());
  }

  private track(shard: number, work: Promise<void>): void {
    const { clock, logger } = this.options;
    invariant(!this.isBusy(shard), "a shard's directory has two users", { shard });
    const failed = (err: unknown): void => {
      logger.warn({ shard, err }, "Could not yet delete a replica that has moved away");
      const retry = (): void => {
        this.retries.delete(shard);
        this.finished();
      };
      if (!this.closed) this.retries.set(shard, clock.after(RETRY_MS, retry));
    };
    const done = (): void => {
      this.work.delete(shard);
      if (!this.closed) this.finished();
    };
    this.work.set(shard, work.catch(failed).then(done));
  }

  /** A crash on the way leaves a replica that cannot lead, with all of its log or an empty one. */
  private async delete(shard: number): Promise<void> {
    const { name, clusterId, nameServer, disk, logger } = this.options;
    const directory = this.options.shardDirectory(shard);
    const names = await disk.list(directory).catch((caught: unknown): string[] => {
      if (isAbsent(caught)) return [];
      throw caught;
    });
    if (names.length > 0) {
      await deleteLog(new ShardDirectory(disk, directory, shard), new ReplicaMark(disk, directory, clusterId));
      for (const file of await disk.list(directory)) await disk.remove(join(directory, file));
      await disk.syncDirectory(directory);
      logger.info({ shard }, "A replica that has moved away was deleted");
    }
    // A folder that is a link or a mount point stays, and does no harm.
    await disk
      .removeDirectory(directory)
      .catch((err: unknown): void => logger.debug({ shard, err }, "Could not remove the folder of a former replica"));
    await nameServer.changes.confirmDeleted(shard, name);
  }
}
