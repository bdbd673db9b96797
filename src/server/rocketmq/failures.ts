/** What both of RocketMQ's protocols do with a failure. */
import { GantryError, publicMessage } from "../../common/model/errors.js";
import { type Clock, sleep } from "../../common/util/clock.js";
import type { Logger } from "../../common/util/logger.js";
import { reportError } from "../api/report-error.js";

const RETRY_PAUSE_MS = 50;

/** Neither protocol has a place for Gantry's code or for an unknown outcome, so the text says both. */
export function failureText(error: GantryError): string {
  return `${error.code}: ${publicMessage(error)}${error.outcomeUnknown ? " The call may have taken effect." : ""}`;
}

export function logIfUnexpected(caught: unknown, logger: Logger): void {
  reportError(caught, logger, "A RocketMQ call");
}

/** Whether the failure is likely to end with a failover. */
function isLeaderless({ code }: GantryError): boolean {
  return code === "UNAVAILABLE" || code === "NOT_LEADER";
}

/** Repeats a call while its shard has no leader. RocketMQ's clients would use up their few tries with no delay. */
export async function untilLed<Result>(
  clock: Clock,
  shouldGiveUp: (waitedMs: number) => boolean,
  call: () => Promise<Result>,
): Promise<Result> {
  const startMs = clock.monotonicMs();
  let unknownOutcome: GantryError | undefined;
  for (;;) {
    try {
      return await call();
    } catch (caught) {
      if (!(caught instanceof GantryError)) throw caught;
      if (caught.outcomeUnknown) unknownOutcome = caught;
      if (!isLeaderless(caught) || shouldGiveUp(clock.monotonicMs() - startMs)) throw unknownOutcome ?? caught;
    }
    await sleep(clock, RETRY_PAUSE_MS);
  }
}
