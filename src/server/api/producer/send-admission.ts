/**
 * Every send passes through here on its way from a front to the shards. It first waits for its principal's quota, and
 * then holds its share of a memory budget until it is answered. The quota comes first because the budget is shared by
 * all principals: a send that waits for its quota must hold none of it.
 */
import type { Principal } from "../access/access.js";
import type { Demand, Quotas } from "./quotas.js";
import { costOf, type SendBudget } from "./send-budget.js";

export interface SendRequest extends Demand {
  readonly principal: Principal;
  /** The HOST:PORT of the sender's connection. */
  readonly client: string;
  /** Called at once if the send has to wait for its quota, so that a stream can stop reading until `turn` settles. */
  readonly onQuotaWait?: (turn: Promise<void>) => void;
}

/** Throws BROKER_BUSY to refuse. With no quota to wait for, `store` starts before this returns, which keeps sends in order. */
export function admitSend<Result>(
  quotas: Quotas,
  budget: SendBudget,
  request: SendRequest,
  store: () => Promise<Result>,
): Promise<Result> {
  const turn = quotas.pace(request.principal, request);
  const hold = (): Promise<Result> => budget.holding(request.client, costOf(request.bytes, request.messages), store);
  if (!turn) return hold();
  request.onQuotaWait?.(turn);
  return turn.then(hold);
}
