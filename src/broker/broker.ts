import type { TopicDefinition } from "../../gen/gantry/store/v1/definitions_pb.js";
import type { Clock } from "../model/clock.js";
import { GantryError } from "../model/errors.js";
import type { Logger } from "../model/logger.js";
import type { ShardApi } from "../model/shard-api.js";
import type { NameServer } from "../nameserver/name-server.js";
import type { Definitions } from "../nameserver/restore.js";
import { openShard, type Shard } from "../shard/open-shard.js";
import type { Disk } from "../storage/disk.js";
import { quotePath } from "../storage/storage-errors.js";
import { type Assignments, reconcile } from "./reconcile.js";
import { ShardHost } from "./shard-host.js";

export interface BrokerOptions {
  readonly name: string;
  readonly shardIds: readonly number[];
  readonly nameServer: Assignments & Pick<NameServer, "takeEpoch" | "restore">;
  readonly disk: Disk;
  readonly clock: Clock;
  readonly logger: Logger;
  readonly segmentBytes: number;
  shardDirectory(id: number): string;
}

export function shardMissing(directory: string): GantryError {
  return new GantryError("DATA_DAMAGED", `The shard in ${quotePath(directory)} is missing.`, {
    hint: "Put its folder back, or restore the data directory from a backup.",
  });
}

/** Waits for all, so that nothing is still running when one of them has failed. */
async function settleAll<T>(work: readonly Promise<T>[]): Promise<T[]> {
  await Promise.allSettled(work);
  return Promise.all(work);
}

/** Hosts shards, and keeps them in step with the name server. */
export class Broker {
  private readonly hosts: Map<number, ShardHost> = new Map();
  private readonly watchers: Set<() => void> = new Set();

  private constructor({
    name,
    shardIds,
    nameServer,
    shardDirectory,
    disk,
    clock,
    logger,
    segmentBytes,
  }: BrokerOptions) {
    for (const id of shardIds) {
      const nextEpoch = (lastEpochInLog: number): Promise<number> => nameServer.takeEpoch(id, name, lastEpochInLog);
      const host = new ShardHost({
        id,
        clock,
        logger,
        open: (onFailure: (error: GantryError) => void): Promise<Shard> =>
          openShard({ id, directory: shardDirectory(id), disk, clock, logger, segmentBytes, nextEpoch, onFailure }),
        reconcile: (shard: Shard): Promise<void> => reconcile(shard, nameServer),
        changed: (): void => this.watchers.forEach((watcher: () => void): void => watcher()),
      });
      this.hosts.set(id, host);
    }
  }

  /** Resolves once every shard takes calls. If one cannot, all are closed again. */
  static async start(options: BrokerOptions): Promise<Broker> {
    const broker = new Broker(options);
    const hosts = [...broker.hosts.values()];
    try {
      const shards = await settleAll(hosts.map((host: ShardHost): Promise<Shard> => host.open()));
      const held = shards.map((shard: Shard): Definitions => shard.definitions());
      const topics = held.flatMap((one: Definitions) => one.topics);
      const missing = topics
        .flatMap((topic: TopicDefinition): number[] => [...new Set(topic.queueShards)])
        .find((id: number): boolean => !broker.hosts.has(id));
      if (missing !== undefined) throw shardMissing(options.shardDirectory(missing));
      await options.nameServer.restore({ topics, groups: held.flatMap((one: Definitions) => one.groups) });
      await settleAll(hosts.map((host: ShardHost): Promise<void> => host.serve()));
      await settleAll(hosts.map((host: ShardHost): Promise<void> => host.catchUp()));
      return broker;
    } catch (caught) {
      await broker.close().catch((err: unknown): void => options.logger.warn({ err }, "A shard closed badly"));
      throw caught;
    }
  }

  /** Every shard takes calls. */
  get serving(): boolean {
    return [...this.hosts.values()].every((host: ShardHost): boolean => host.serving);
  }

  /** Calls `changed` when a shard fails or comes back. Returns the function that ends the watch. */
  watch(changed: () => void): () => void {
    this.watchers.add(changed);
    return (): void => void this.watchers.delete(changed);
  }

  shardIds(): number[] {
    return [...this.hosts.keys()];
  }

  /** Undefined if this broker does not host it. Throws UNAVAILABLE while it is down. */
  shard(id: number): ShardApi | undefined {
    return this.hosts.get(id)?.shard;
  }

  async close(): Promise<void> {
    await settleAll([...this.hosts.values()].map((host: ShardHost): Promise<void> => host.close()));
  }
}
