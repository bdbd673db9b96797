/** Gathers the results of one `sendBatch` call behind one promise. */
import { GantryError } from "../../common/model/errors.js";
import { formatCount } from "../../common/util/count-text.js";
import type { Receipt } from "./types.js";

/**
 * Some or all of the messages of `sendBatch` failed. The code is that of the first failure. `outcomeUnknown` is false
 * only if nothing was stored, so that the whole batch can be sent again.
 */
export class SendBatchError extends GantryError {
  /** For each message, in order: its receipt if it is stored, or else its own error. */
  declare readonly results: readonly (Receipt | GantryError)[];

  /** `place` is that of the failure to report. */
  constructor(results: readonly (Receipt | GantryError)[], place: number) {
    const cause = results[place] as GantryError;
    const errors = results.filter((result) => result instanceof GantryError);
    const stored = results.length - errors.length;
    const outcomeUnknown = stored > 0 || errors.some((error) => error.outcomeUnknown);
    const account = outcomeUnknown
      ? `${formatCount(stored)} of ${formatCount(results.length)} are known to be stored: see the error's results.`
      : "None of the batch is stored.";
    super(cause.code, `messages[${place}] failed: ${cause.reason} ${account}`, {
      hint: cause.hint,
      retryable: stored === 0 && errors.every((error) => error.retryable),
      outcomeUnknown,
      field: cause.field,
      cause,
    });
    // Not enumerable, so that logging the error does not print every receipt.
    Object.defineProperty(this, "results", { value: results });
  }
}

/** For a batch that is refused at the call, because of the message at `place`. */
export function refusedBatch(count: number, place: number, error: GantryError): SendBatchError {
  const ofOthers = new GantryError(
    "EARLIER_SEND_FAILED",
    `Not sent, because messages[${place}] failed: ${error.reason}`,
    {
      hint: "Send it again.",
      retryable: true,
      cause: error,
    },
  );
  const results = new Array<GantryError>(count).fill(ofOthers);
  results[place] = error;
  return new SendBatchError(results, place);
}

export class BatchResults {
  private readonly results: (Receipt | GantryError)[];
  private missing: number;
  private firstFailure: number = Infinity;

  constructor(
    count: number,
    private readonly resolve: (receipts: Receipt[]) => void,
    private readonly reject: (error: SendBatchError) => void,
  ) {
    this.results = new Array<Receipt | GantryError>(count);
    this.missing = count;
  }

  readonly stored: (result: Receipt | GantryError, place: number) => void = (result, place) => {
    this.results[place] = result;
    if (--this.missing > 0) return;
    if (this.firstFailure === Infinity) this.resolve(this.results as Receipt[]);
    else this.reject(new SendBatchError(this.results, this.firstFailure));
  };

  readonly failed: (error: GantryError, place: number) => void = (error, place) => {
    this.firstFailure = Math.min(this.firstFailure, place);
    this.stored(error, place);
  };
}
