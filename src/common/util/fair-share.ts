/** For this long, urgent work goes first without exception. So a burst of it keeps its order. */
const GRACE_MS = 1000;
/** After that, the work that it overtakes gets one turn for this many. */
const URGENT_TURNS = 15;

/** Says when work that keeps being overtaken is owed a turn, so that it never starves. */
export class FairShare {
  private overtakenSinceMs: number = Infinity;
  /** How many urgent turns have not been made up for. */
  private debt: number = 0;

  /** How many turns the overtaken work should get now. */
  get owed(): number {
    return Math.floor(this.debt / URGENT_TURNS);
  }

  /** Urgent work has taken this many turns. Turns that were owed and not used are not saved up. */
  overtook(turns: number, nowMs: number): void {
    this.overtakenSinceMs = Math.min(this.overtakenSinceMs, nowMs);
    if (nowMs - this.overtakenSinceMs >= GRACE_MS) this.debt = Math.min(this.debt, URGENT_TURNS) + turns;
  }

  paid(turns: number): void {
    this.debt = Math.max(0, this.debt - turns * URGENT_TURNS);
  }

  /** Nothing is being overtaken any more. */
  reset(): void {
    this.overtakenSinceMs = Infinity;
    this.debt = 0;
  }
}
