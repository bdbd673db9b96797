/** Decides what to do about a replica's damage. Bytes count as lost only when no in-sync replica can have them. */
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { repairFromPeers } from "./repair.js";
import type { ShardEngine } from "../../../engine/shard/shard-engine.js";
import type { Damage } from "../../../engine/log/log-store.js";
import type { ReplicaContext } from "../replica-context.js";

export type Remedy =
  /** Some damage was repaired, so the log must be replayed. */
  | "reopen"
  /** A replica that may have the bytes is away, or an undamaged replica should lead. */
  | "wait"
  /** Only the leader's snapshot can replace the bytes. */
  | "snapshot"
  /** No replica has the bytes, so this one goes on without them. */
  | "lost";

function keyOf({ start, end }: Damage): string {
  return `${start}-${end}`;
}

export class RepairPolicy {
  private readonly lost: Set<string> = new Set();
  /** Every in-sync replica has been asked for these, so a replica that is away is not waited for again. */
  private readonly everLost: Set<string> = new Set();
  /** The leader when `lost` was filled. A new leader may have what that one lacked. */
  private lostUnder: string = "";
  /** The outdated replicas that did not answer when `lost` was filled. They are asked once they are in sync. */
  private readonly unasked: Set<string> = new Set();
  private waiting: boolean = false;

  constructor(private readonly context: ReplicaContext) {}

  /** Damage that other replicas have not been asked about. A lone replica has nobody to ask. */
  pending({ log }: ShardEngine, { replicas, leader, inSync }: ShardRecord): Damage[] {
    if (log.damage.length === 0 || replicas.length === 1) return [];
    const hasNewLeader = leader !== this.lostUnder && leader !== this.context.name.broker;
    if (hasNewLeader || inSync.some((broker: string): boolean => this.unasked.has(broker))) {
      this.lost.clear();
      this.unasked.clear();
    }
    return log.damage.filter((damage: Damage): boolean => !this.lost.has(keyOf(damage)));
  }

  async repair(engine: ShardEngine, record: ShardRecord): Promise<Remedy> {
    const { name, nameServer, network, clock, logger } = this.context;
    const others = record.replicas.filter((broker: string): boolean => broker !== name.broker);
    const peers = new Map(others.map((broker: string) => [broker, nameServer.broker(broker)!.address]));
    const remedies = new Set<Remedy>();
    const away = new Set<string>();
    const pending = this.pending(engine, record);
    for (const damage of pending) {
      const options = { log: engine.log, name, committed: engine.committed, peers, network, clock };
      const { repaired, silent, damagedToo } = await repairFromPeers(options, damage);
      for (const broker of silent) away.add(broker);
      if (repaired) logger.warn({ shard: name.shard, ...damage }, "Damage was repaired from another replica");
      // An undamaged replica may lack the bytes because they were never committed. It must not be made to match this one.
      const mayBeIntact = (broker: string): boolean =>
        peers.has(broker) && !damagedToo.has(broker) && !(silent.has(broker) && this.everLost.has(keyOf(damage)));
      if (repaired) remedies.add("reopen");
      else if (mayBeIntact(record.leader) && !silent.has(record.leader)) remedies.add("snapshot");
      else if (record.inSync.some(mayBeIntact)) remedies.add("wait");
    }
    const remedy = (["reopen", "snapshot", "wait"] as const).find((one: Remedy): boolean => remedies.has(one));
    if (remedy === "wait" && !this.waiting) {
      logger.warn(
        { shard: name.shard, inSync: record.inSync },
        `A damaged replica waits for another to repair it, or to lead. If none can, run: gantry cluster force-leader ${name.shard}`,
      );
    }
    this.waiting = remedy === "wait";
    if (remedy) return remedy;
    this.lostUnder = record.leader;
    for (const broker of away) if (!record.inSync.includes(broker)) this.unasked.add(broker);
    for (const damage of pending) {
      this.lost.add(keyOf(damage));
      this.everLost.add(keyOf(damage));
      logger.error({ shard: name.shard, ...damage }, "No replica can repair this damage");
    }
    return "lost";
  }
}
