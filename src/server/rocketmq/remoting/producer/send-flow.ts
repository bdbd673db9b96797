import type { Receipt, SendOutcome } from "../../../../common/model/encoding/send-results.js";
import { GantryError, withOutcome } from "../../../../common/model/errors.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { admitSend } from "../../../api/producer/send-admission.js";
import { StreamBudget } from "../../../api/producer/send-budget.js";
import type { Request } from "../request.js";
import type { FrontContext } from "../service.js";

/**
 * Holds the port's sends to their quotas and their memory budget. While the disk is behind, a connection that sends is
 * not read, rather than refused: the sender of a one-way message would never hear of a refusal.
 */
export class SendFlow {
  private readonly budget: StreamBudget;

  constructor(private readonly context: FrontContext) {
    this.budget = new StreamBudget(context.clock);
  }

  admit<Result>(
    { principal, peer }: Request,
    messages: number,
    bytes: number,
    store: () => Promise<Result>,
  ): Promise<Result> {
    const { budget } = this;
    const demand = { principal, client: peer.remote.text, messages, bytes, patienceMs: LIMITS.quotaWaitMs };
    return admitSend(this.context.api.quotas, budget, demand, () => {
      if (budget.contended) budget.wait(peer.pause());
      return store();
    });
  }
}

/** A response has one code, so a batch fails as a whole. */
export function receiptsOf(outcomes: SendOutcome[]): Receipt[] {
  const failure = outcomes.find((outcome) => outcome instanceof GantryError);
  if (!failure) return outcomes as Receipt[];
  throw outcomes.every((outcome) => outcome instanceof GantryError) ? failure : withOutcome(failure, true);
}
