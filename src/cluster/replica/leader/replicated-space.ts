import type { Confirm } from "../../../../gen/gantry/peer/v1/replication_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Space } from "../../../engine/log/log-store.js";

/**
 * The room that a shard has for messages. A commit needs the leader and one follower. If messages filled the last
 * follower's disk, not even a purge could commit after them.
 */
export class ReplicatedSpace implements Space {
  /** What each follower said last. A follower that has said nothing is assumed to have room. */
  private readonly reports: Map<string, Pick<Confirm, "diskFull" | "freeBytes">> = new Map();
  private hasHeardFull: boolean = false;

  constructor(
    private readonly own: Space,
    private readonly inSyncFollowers: () => readonly string[],
  ) {}

  get spaceShortage(): GantryError | undefined {
    const { spaceShortage } = this.own;
    if (spaceShortage || !this.hasHeardFull) return spaceShortage;
    const followers = this.inSyncFollowers();
    if (followers.length === 0 || followers.some((broker) => this.hasRoomOn(broker))) return undefined;
    const reason = `Messages need a second replica, and the disk is full on broker ${followers.map(quote).join(" and ")}.`;
    return new GantryError("DISK_FULL", reason, { hint: "Free some space there, or purge a topic.", retryable: true });
  }

  get freeBytes(): number {
    const ofFollowers = this.inSyncFollowers().map((broker) => this.reports.get(broker)?.freeBytes ?? Infinity);
    return Math.min(this.own.freeBytes, ofFollowers.length > 0 ? Math.max(...ofFollowers) : Infinity);
  }

  hasRoomOn(broker: string): boolean {
    return !this.reports.get(broker)?.diskFull;
  }

  record(broker: string, confirm: Confirm): void {
    this.reports.set(broker, confirm);
    this.hasHeardFull ||= confirm.diskFull;
  }
}
