/** What the core knows of a group's rate limit and its cap on messages in flight. The rest is in `delivery/flow`. */
import type { MemberLoad } from "../../../../../../gen/gantry/peer/v1/flow_pb.js";
import type { Group } from "../../../../../../gen/gantry/v1/group_pb.js";

/** A member's prefetch is at most what the rate limit allows in this time, so that a stalled handler builds up no burst. */
const PREFETCH_MS_MAX = 200;

export type Load = Pick<MemberLoad, "heads" | "prefetch">;

export function isLimited({ rateLimit, maxInFlight }: Group): boolean {
  return Boolean(rateLimit || maxInFlight);
}

/** How many of its handlers a member needs for these messages. */
export function handlersFor(load: Load | undefined): number {
  return load ? Math.max(0, load.heads - load.prefetch) : 0;
}

/** A limited group's messages are leased only under one of these. Each lease counts it down. */
export class Permit {
  private readonly prefetchMax: number;
  private readonly isCapped: boolean;

  /** `elsewhere` is what the members hold from other shards, by their ids. */
  constructor(
    { rateLimit, maxInFlight }: Group,
    public left: number = 0,
    readonly elsewhere?: ReadonlyMap<string, Load>,
  ) {
    this.isCapped = Boolean(maxInFlight);
    this.prefetchMax = rateLimit ? Math.floor((rateLimit * PREFETCH_MS_MAX) / 1000) : Infinity;
  }

  /**
   * A member's prefetch is as large as the member has shown a need for: what it has lately settled, and enough for its
   * next batch to be twice the last. Under a cap, prefetched messages take places from other members' free handlers, so
   * the prefetch is only twice `paced`.
   */
  prefetchFor(paced: number, settledLately: number, minPrefetch: number, batchSize: number): number {
    const needed = this.isCapped ? 2 * paced : settledLately;
    const { prefetchMax } = this;
    return Math.max(Math.min(needed, prefetchMax), Math.min(minPrefetch, Math.max(prefetchMax, 3 * batchSize - 1)));
  }
}
