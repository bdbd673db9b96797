const WIDTH_MIN = 6;
const WIDTH_MAX = 16;
/** A merge must make a run this many times its largest input, so an entry is rewritten only a few times. */
const GROWTH_MIN = 5;
/** With more neighbours than this, the cheapest are merged even if their sizes are uneven. */
const RUNS_MAX = 32;
/** What having a run at all costs, in entries. */
const RUN_WEIGHT = 1024;

export interface Candidate {
  readonly entryCount: number;
  /** How much of the log that it indexed is still there: 0 to 1. */
  readonly liveShare: number;
}

export interface MergeChoice {
  readonly first: number;
  readonly count: number;
  /** About how many entries it will write. */
  readonly weight: number;
}

/** Size-tiered: of runs that are neighbours, the cheapest ones worth rewriting as one. */
export function chooseMerge(runs: readonly Candidate[]): MergeChoice | undefined {
  let best: MergeChoice | undefined;
  for (let first = 0; first < runs.length; first++) {
    let weight = 0;
    let heaviest = 0;
    for (let count = 1; count <= WIDTH_MAX && first + count <= runs.length; count++) {
      const { entryCount, liveShare } = runs[first + count - 1]!;
      const own = entryCount * liveShare + RUN_WEIGHT;
      weight += own;
      heaviest = Math.max(heaviest, own);
      const worthwhile =
        count === 1
          ? liveShare <= 0.5
          : count >= WIDTH_MIN && (weight >= heaviest * GROWTH_MIN || runs.length > RUNS_MAX);
      // By the cost of each run that it gets rid of, so that a backlog is merged in wide steps.
      if (worthwhile && (!best || weight / Math.max(1, count - 1) < best.weight / Math.max(1, best.count - 1))) {
        best = { first, count, weight };
      }
    }
  }
  return best;
}
