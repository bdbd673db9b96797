const WIDTH_MIN = 6;
const WIDTH_MAX = 16;
/** A merge must make a file this many times its largest input, so an entry is rewritten only a few times. */
const GROWTH_MIN = 5;
/** With more neighbours than this, the cheapest are merged even if their sizes are uneven. */
const FILES_MAX = 32;
/** What having one more file costs, in entries. */
const FILE_WEIGHT = 1024;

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

/** Size-tiered: of files that are neighbours, the cheapest ones worth rewriting as one. */
export function chooseMerge(files: readonly Candidate[]): MergeChoice | undefined {
  let best: MergeChoice | undefined;
  for (let first = 0; first < files.length; first++) {
    let weight = 0;
    let heaviest = 0;
    for (let count = 1; count <= WIDTH_MAX && first + count <= files.length; count++) {
      const { entryCount, liveShare } = files[first + count - 1]!;
      const own = entryCount * liveShare + FILE_WEIGHT;
      weight += own;
      heaviest = Math.max(heaviest, own);
      const worthwhile =
        count === 1
          ? liveShare <= 0.5
          : count >= WIDTH_MIN && (weight >= heaviest * GROWTH_MIN || files.length > FILES_MAX);
      // By the cost of each file that it gets rid of, so that a backlog is merged in wide steps.
      if (worthwhile && (!best || weight / Math.max(1, count - 1) < best.weight / Math.max(1, best.count - 1))) {
        best = { first, count, weight };
      }
    }
  }
  return best;
}
