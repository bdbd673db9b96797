/** The command's side of `gantry backup --server`: finds the shards' leaders, and reads from them. */
import { randomUUID } from "node:crypto";
import { Backup } from "../../../gen/gantry/peer/v1/backup_pb.js";
import { Catalog } from "../../cluster/nameserver/store/catalog.js";
import type { StoreEntry } from "../../cluster/nameserver/store/store.js";
import { lastEpochOf } from "../../cluster/replica/history.js";
import { GantryError } from "../../common/model/errors.js";
import type { LeaderLog } from "./backup-log.js";
import type { RemoteCluster } from "./remote-cluster.js";

export class BackupReader {
  catalog!: Catalog;
  copiedBytes: number = 0;
  /** The broker that gave the metadata. It is called at the address that worked, since its registered one may not. */
  private answering: { broker: string; address: string } = { broker: "", address: "" };

  constructor(readonly remote: RemoteCluster) {}

  async refresh(): Promise<Catalog> {
    const { address } = this.remote;
    const entries: StoreEntry[] = [];
    let revision = 0;
    for await (const { part, broker } of this.remote.stream(address, Backup.method.readMetadata, {})) {
      revision = Number(part!.revision);
      for (const { key, value } of part!.puts) entries.push({ key, value, revision });
      this.answering = { broker, address };
    }
    return (this.catalog = new Catalog(entries, revision));
  }

  /** The logs' ends. They are consistent if every outbox was held meanwhile: then they cut no atomic step in two. */
  async cut(ids: readonly number[]): Promise<{ ends: (LeaderLog | undefined)[]; isConsistent: boolean }> {
    const token = randomUUID();
    const each = <Result>(call: (shard: number) => Promise<Result>): Promise<(Result | undefined)[]> =>
      Promise.all(ids.map((id) => call(id).catch((): undefined => undefined)));
    const hold = (release: boolean): Promise<({ wasUnbroken: boolean } | undefined)[]> =>
      each(async (shard) => {
        const request = { clusterId: this.catalog.cluster!.id, shard, token, release };
        return this.remote.channel(this.addressOf(shard)).unary(Backup.method.holdOutbox, request);
      });
    const held = await hold(false);
    const ends = await each((shard) => this.logOf(shard));
    const released = await hold(true);
    return { ends, isConsistent: held.every(Boolean) && released.every((answer) => answer?.wasUnbroken) };
  }

  async logOf(shard: number): Promise<LeaderLog> {
    const { remote, catalog } = this;
    const address = this.addressOf(shard);
    const named = { clusterId: catalog.cluster!.id, shard };
    const { epochs, committed: end } = await remote.channel(address).unary(Backup.method.describeLog, named);
    const epoch = lastEpochOf({ epochs, end });
    return {
      epochs,
      end,
      read: (what) => this.joined(remote.stream(address, Backup.method.readLog, { ...named, epoch, what })),
    };
  }

  private addressOf(shard: number): string {
    const { catalog, answering } = this;
    const leader = catalog.brokers.get(catalog.shards.get(shard)!.leader);
    if (leader?.live) return leader.name === answering.broker ? answering.address : leader.address;
    throw new GantryError("UNAVAILABLE", `Shard ${shard} is down, so the backup would lack it.`, {
      hint: "Earlier backups are untouched. See why with: gantry cluster status",
    });
  }

  private async *joined(responses: AsyncIterable<{ bytes: Uint8Array; more: boolean }>): AsyncGenerator<Buffer> {
    const parts: Uint8Array[] = [];
    for await (const { bytes, more } of responses) {
      this.copiedBytes += bytes.length;
      parts.push(bytes);
      if (!more) yield Buffer.concat(parts.splice(0));
    }
  }
}
