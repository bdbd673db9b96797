import { useEffect, useRef } from "preact/hooks";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { commonestErrors, type ErrorTally } from "../../common/model/reports/error-counts.js";
import { call } from "./api.js";
import { type Loaded, useQuery } from "./use-query.js";

export interface Choice {
  readonly topic: string;
  readonly group: string;
  readonly selection: {
    all?: boolean;
    errorContains?: string;
    error?: string;
    orderKey?: string;
    id?: string;
    member?: string;
  };
}

export interface Counts {
  readonly count: bigint;
  readonly errors: readonly ErrorTally[];
}

/** Counting reads every dead letter. While their number is unchanged, the next count waits this many times as long as the last took. */
const REST_PER_COUNT_TIME = 50;

/** `dead` is how many the group has in all. A count that is no longer wanted stops at its next page. */
export function useDeadLetterCounts(choice: Choice, dead: bigint): Loaded<Counts> {
  const key = JSON.stringify(choice);
  const wanted = useRef({ key, dead });
  wanted.current = { key, dead };
  useEffect(() => () => void (wanted.current = { key: "", dead }), []);
  const last = useRef<{ key: string; dead: bigint; counts: Counts; restsUntilMs: number } | undefined>(undefined);
  return useQuery(async () => {
    const [{ dead }, before, startedMs] = [wanted.current, last.current, performance.now()];
    if (before?.key === key && before.dead === dead && startedMs < before.restsUntilMs) return before.counts;
    let counts: Counts = { count: 0n, errors: [] };
    let pageToken = "";
    do {
      const page = await call(Admin.method.countDeadLetters, { ...choice, pageToken });
      counts = { count: counts.count + page.count, errors: commonestErrors([...counts.errors, ...page.errors]) };
      pageToken = page.nextPageToken;
    } while (pageToken !== "" && wanted.current.key === key);
    const restsUntilMs = startedMs + REST_PER_COUNT_TIME * (performance.now() - startedMs);
    if (pageToken === "") last.current = { key, dead, counts, restsUntilMs };
    return counts;
  }, [key]);
}
