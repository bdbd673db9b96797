import type { Logger } from "../../../common/util/logger.js";
import type { Damage } from "../log-store.js";
import { byStart, overlap, type Range } from "../../../common/util/ranges.js";

/** Past this, a file's ranges are joined into one. */
const RANGES_PER_FILE_MAX = 64;

/** The damage met so far, in order, each byte once. */
export class DamageList {
  all: readonly Damage[] = [];
  readonly listeners: ((damage: Damage) => void)[] = [];

  constructor(private readonly logger: Logger) {}

  /** The segment has been removed. */
  forget(segment: Range): void {
    const left = this.all.filter((known: Damage): boolean => !overlap(known, segment));
    if (left.length < this.all.length) this.all = left;
  }

  add(damage: Damage): void {
    const { file } = damage;
    const inFile = this.all.filter((known: Damage): boolean => known.file === file);
    if (inFile.some((known: Damage): boolean => known.start <= damage.start && damage.end <= known.end)) return;
    this.logger.error({ ...damage }, "part of the log is damaged");
    let { start, end } = damage;
    const joined = inFile.filter(
      (known: Damage): boolean => inFile.length >= RANGES_PER_FILE_MAX || (known.start <= end && start <= known.end),
    );
    for (const known of joined) [start, end] = [Math.min(start, known.start), Math.max(end, known.end)];
    const others = this.all.filter((known: Damage): boolean => !joined.includes(known));
    this.all = [...others, { start, end, file }].sort(byStart);
    for (const listener of this.listeners) listener(damage);
  }
}
