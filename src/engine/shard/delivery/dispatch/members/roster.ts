/** The members of one subscription, and which of them gets the next message. */
import type { Frame, Member } from "./member.js";
import type { Permit } from "./permit.js";

/** A member is asked for its prefetched messages once its oldest lease is this old, and at most this often. */
const RECALL_AFTER_MS = 250;
const RECALL_INTERVAL_MS = 500;

export class Roster {
  readonly members: Member[] = [];
  private turn: number = 0;
  private chosen: Member | undefined;
  /** The chosen member keeps its turn until it has this many heads. */
  private chosenUntilHeads: number = 0;
  /** The fewest heads held by a member that could take more. */
  private headsMin: number = 0;

  constructor(private readonly admitsSuspect: (limit: number) => boolean) {}

  add(member: Member): void {
    this.members.push(member);
  }

  remove(member: Member): void {
    this.members.splice(this.members.indexOf(member), 1);
  }

  /** No lease ends before this. */
  get deadlineMs(): number {
    let deadlineMs = Infinity;
    for (const member of this.members) deadlineMs = Math.min(deadlineMs, member.deadlineMs);
    return deadlineMs;
  }

  takeFrames(awaitsRead: boolean): Frame[] {
    const frames: Frame[] = [];
    for (const member of this.members) {
      const frame = member.takeFrame(awaitsRead);
      if (frame) frames.push(frame);
    }
    return frames;
  }

  /** Call it before `survey`. A group without limits needs no permit. */
  usePermit(permit: Permit | undefined): void {
    for (const member of this.members) member.usePermit(permit);
  }

  /** Call it before a round of leasing. */
  survey(nowMs: number): void {
    this.chosen = undefined;
    this.headsMin = Infinity;
    for (const member of this.members) {
      member.survey(nowMs);
      if (member.roomForHeads > 0) this.headsMin = Math.min(this.headsMin, member.heads);
    }
  }

  /** The messages that are handed out next have this priority. */
  setPriority(priority: number): void {
    for (const member of this.members) member.priority = priority;
    this.chosen = undefined;
  }

  hasRoom(): boolean {
    return this.chosen?.takesHead() === true || this.members.some((member) => member.takesHead());
  }

  /** The least busy member with room. A busy one keeps its turn for a while, so that its leases are long ranges. */
  choose(): Member | undefined {
    const { chosen } = this;
    if (chosen && chosen.heads < this.chosenUntilHeads && chosen.takesHead()) return chosen;
    this.chosen = this.leastBusy(0);
    const heads = this.chosen?.heads ?? 0;
    this.chosenUntilHeads = this.members.length === 1 ? Infinity : heads + 1 + (heads >> 3);
    return this.chosen;
  }

  /** How many messages the member that `choose` gave may get in its turn. */
  shareOf(chosen: Member): number {
    return Math.min(chosen.roomForHeads, this.chosenUntilHeads - chosen.heads);
  }

  chooseForSuspect(limit: number): Member | undefined {
    return this.admitsSuspect(limit) ? this.leastBusy(limit) : undefined;
  }

  /** A member with more than its share of sequences gets no more of them, so that they run dry and can move. */
  mayFollow(member: Member, suspectLimit: number): boolean {
    if (suspectLimit > 0 && !(member.takesSuspect(suspectLimit) && this.admitsSuspect(suspectLimit))) return false;
    return member.takesFollower() && (this.members.length === 1 || member.heads <= this.headsMin + 1);
  }

  /**
   * If a round has left some member idle, asks those that sit on prefetched messages to release them. Returns when to
   * look again.
   */
  recallPrefetched(nowMs: number): number {
    if (this.members.length === 1 || !this.members.some((member) => member.isIdle)) return Infinity;
    let nextMs = Infinity;
    for (const member of this.members) {
      const { concurrency } = member.options;
      if (concurrency === 0 || member.heads <= concurrency) continue;
      const dueMs = Math.max(member.leases.oldest!.sinceMs + RECALL_AFTER_MS, member.recalledAtMs + RECALL_INTERVAL_MS);
      if (dueMs <= nowMs) member.recall(nowMs);
      nextMs = Math.min(nextMs, dueMs <= nowMs ? nowMs + RECALL_INTERVAL_MS : dueMs);
    }
    return nextMs;
  }

  private leastBusy(suspectLimit: number): Member | undefined {
    const { members } = this;
    let best: Member | undefined;
    let bestTurn = this.turn;
    for (let step = 1; step <= members.length; step++) {
      const turn = (this.turn + step) % members.length;
      const member = members[turn]!;
      if (best && member.allHeads >= best.allHeads) continue;
      if ((suspectLimit > 0 && !member.takesSuspect(suspectLimit)) || !member.takesHead()) continue;
      best = member;
      bestTurn = turn;
      if (best.allHeads === 0) break;
    }
    this.turn = bestTurn;
    return best;
  }
}
