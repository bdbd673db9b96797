/**
 * The clients of each group, whichever process they are connected to. Clients divide a topic's queues among themselves,
 * so all must see one list. It lives in memory, and every process repeats its part each second.
 */
import type { AnnounceRequest } from "../../../../gen/gantry/peer/v1/offsets_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { TopicState } from "../../state/topics.js";
import type { Needs } from "../parts.js";
import { atShardLimit } from "./refusals.js";

/** A process that has been silent for this long is gone, with its clients. */
const SILENCE_MS = 8000;
/** A new leader has heard from every process after this long. */
const WARM_UP_MS = 4000;

interface Announcement {
  readonly clients: readonly string[];
  readonly atMs: number;
}

export class ClientLists {
  /** By topic and group, and then by process. */
  private readonly groups: Map<string, Map<string, Announcement>> = new Map();
  private clientCount: number = 0;
  private readonly startedAtMs: number;

  constructor(private readonly deps: Needs<"state" | "clock">) {
    this.startedAtMs = deps.clock.monotonicMs();
  }

  announce(topic: TopicState, request: AnnounceRequest): { clients: string[]; isPartial: boolean } {
    const { groupName, front, clients } = request;
    const key = `${topic.id}/${groupName}`;
    const fronts = this.groups.get(key) ?? new Map<string, Announcement>();
    const others = [...fronts].flatMap(([name, one]) => (name === front ? [] : one.clients));
    const added = clients.length - (fronts.get(front)?.clients.length ?? 0);
    if (added > 0) this.checkRoom(groupName, others.length + clients.length, added);
    const atMs = this.deps.clock.monotonicMs();
    this.clientCount += added;
    if (clients.length > 0) this.groups.set(key, fronts.set(front, { clients, atMs }));
    else if (fronts.delete(front) && fronts.size === 0) this.groups.delete(key);
    return { clients: [...new Set([...others, ...clients])].sort(), isPartial: atMs - this.startedAtMs < WARM_UP_MS };
  }

  sweep(): void {
    const nowMs = this.deps.clock.monotonicMs();
    for (const [key, fronts] of this.groups) {
      for (const [front, { clients, atMs }] of fronts)
        if (nowMs - atMs >= SILENCE_MS && fronts.delete(front)) this.clientCount -= clients.length;
      if (fronts.size === 0) this.groups.delete(key);
    }
  }

  private checkRoom(group: string, groupSize: number, added: number): void {
    if (this.clientCount + added > LIMITS.offsetMembers)
      throw atShardLimit(this.deps.state.shard, LIMITS.offsetMembers, "listed members");
    if (groupSize <= LIMITS.membersPerGroup) return;
    const reason = `Group ${quote(group)} has ${LIMITS.membersPerGroup} members, which is the limit.`;
    throw new GantryError("LIMIT_EXCEEDED", reason, { hint: "Use fewer members, each with more threads." });
  }
}
