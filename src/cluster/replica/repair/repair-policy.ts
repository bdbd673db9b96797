import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { repairFromPeers } from "./repair.js";
import type { ShardReplica } from "../../../engine/shard/shard-replica.js";
import type { Damage } from "../../../engine/log/log-store.js";
import type { ReplicaContext } from "../replica-context.js";

/**
 * "reopen": something was mended. "wait": a copy that may have the bytes is away, or one that is not hurt should lead.
 * "seed": only a fresh copy from the leader will do. "lost": no copy has them, so this one carries on without.
 */
export type Remedy = "reopen" | "wait" | "seed" | "lost";

function keyOf({ start, end }: Damage): string {
  return `${start}-${end}`;
}

/** Decides what to do about one copy's damage. */
export class RepairPolicy {
  private readonly context: ReplicaContext;
  private readonly lost: Set<string> = new Set();
  /** Every in-sync copy has been asked for these, so none that is away is waited for again. */
  private readonly everLost: Set<string> = new Set();
  /** A new leader may have what the last one lacked. */
  private lostUnder: string = "";
  private waiting: boolean = false;

  constructor(context: ReplicaContext) {
    this.context = context;
  }

  /** Damage that other copies have not been asked about. A lone copy has nobody to ask. */
  pending({ log }: ShardReplica, { replicas, leader }: ShardRecord): Damage[] {
    if (log.damage.length === 0 || replicas.length === 1) return [];
    if (leader !== this.lostUnder && leader !== this.context.name.broker) this.lost.clear();
    return log.damage.filter((damage: Damage): boolean => !this.lost.has(keyOf(damage)));
  }

  async repair(copy: ShardReplica, record: ShardRecord): Promise<Remedy> {
    const { name, nameServer, network, clock, logger } = this.context;
    const others = record.replicas.filter((broker: string): boolean => broker !== name.broker);
    const peers = new Map(others.map((broker: string) => [broker, nameServer.broker(broker)!.address]));
    const remedies = new Set<Remedy>();
    const pending = this.pending(copy, record);
    for (const damage of pending) {
      const options = { log: copy.log, name, committed: copy.committed, peers, network, clock };
      const { repaired, silent, damagedToo } = await repairFromPeers(options, damage);
      if (repaired) logger.warn({ shard: name.shard, ...damage }, "Damage was repaired from another copy");
      // A sound copy may lack the bytes because they were never committed. It must not be made to match this one.
      const mayBeSound = (broker: string): boolean =>
        peers.has(broker) && !damagedToo.has(broker) && !(silent.has(broker) && this.everLost.has(keyOf(damage)));
      if (repaired) remedies.add("reopen");
      else if (mayBeSound(record.leader) && !silent.has(record.leader)) remedies.add("seed");
      else if (record.inSync.some(mayBeSound)) remedies.add("wait");
    }
    const remedy = (["reopen", "seed", "wait"] as const).find((one: Remedy): boolean => remedies.has(one));
    if (remedy === "wait" && !this.waiting) {
      logger.warn(
        { shard: name.shard, inSync: record.inSync },
        `A damaged copy waits for another to mend it, or to lead. If none can: gantry cluster force-leader ${name.shard}`,
      );
    }
    this.waiting = remedy === "wait";
    if (remedy) return remedy;
    this.lostUnder = record.leader;
    for (const damage of pending) {
      this.lost.add(keyOf(damage));
      this.everLost.add(keyOf(damage));
      logger.error({ shard: name.shard, ...damage }, "No copy can repair this damage");
    }
    return "lost";
  }
}
