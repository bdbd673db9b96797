import type { Member } from "./member.js";

/** The members of one subscription, and whose turn it is. */
export class Roster {
  readonly members: Member[] = [];
  private turn: number = 0;
  private chosen: Member | undefined;
  private chosenFor: number = 0;
  /** The fewest heads held by a member that could take more. */
  private headsMin: number = 0;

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

  flush(): void {
    for (const member of this.members) member.flush();
  }

  /** Call it before a round of handing out. */
  survey(nowMs: number): void {
    this.chosen = undefined;
    this.headsMin = Infinity;
    for (const member of this.members) {
      member.pace(nowMs);
      if (member.couldTakeHead) this.headsMin = Math.min(this.headsMin, member.heads);
    }
  }

  get hasRoom(): boolean {
    return this.chosen?.takesHead === true || this.members.some((member) => member.takesHead);
  }

  /** The least busy member with room. A busy one keeps its turn for a while, so that choosing stays cheap. */
  choose(): Member | undefined {
    if (this.chosenFor-- > 0 && this.chosen?.takesHead) return this.chosen;
    this.chosen = this.leastBusy(false);
    this.chosenFor = (this.chosen?.heads ?? 0) >> 3;
    return this.chosen;
  }

  /** A member holds one suspect at most, so that its loss points at one message. */
  chooseForSuspect(): Member | undefined {
    return this.leastBusy(true);
  }

  /** A member with more than its share of sequences gets no more of them, so that they run dry and can move. */
  mayFollow(member: Member): boolean {
    return member.takesFollower && (this.members.length === 1 || member.heads <= this.headsMin + 1);
  }

  private leastBusy(forSuspect: boolean): Member | undefined {
    const { members } = this;
    let best: Member | undefined;
    let bestTurn = this.turn;
    for (let step = 1; step <= members.length; step++) {
      const turn = (this.turn + step) % members.length;
      const member = members[turn]!;
      if ((best && member.heads >= best.heads) || (forSuspect && member.suspect) || !member.takesHead) continue;
      best = member;
      bestTurn = turn;
      if (best.heads === 0) break;
    }
    this.turn = bestTurn;
    return best;
  }
}
