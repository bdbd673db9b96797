/** Finds the first answer to a numbered batch that has been sent before. */
import type { BatchSequence } from "../../../../gen/gantry/v1/producer_pb.js";
import { decodeReceipts } from "../../../common/model/encoding/receipts.js";
import { decodeEvent } from "../../state/records/records.js";
import { terms } from "../../state/records/terms.js";
import { GantryError } from "../../../common/model/errors.js";
import type { SendOutcome } from "../../../common/model/encoding/send-results.js";
import type { SendBatch } from "../../../common/model/shard-api.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import type { Needs } from "../parts.js";

type Deps = Needs<"state" | "journal" | "reader">;

export function forgottenBatch({ number }: BatchSequence): GantryError {
  return new GantryError("OUTCOME_UNKNOWN", `The broker no longer remembers whether batch ${number} was stored.`, {
    hint: "Look the messages up, or send them again with idempotency keys.",
    outcomeUnknown: true,
  });
}

export async function firstOutcomes({ state, journal, reader }: Deps, batch: SendBatch): Promise<SendOutcome[]> {
  const sequence = batch.sequence!;
  const number = Number(sequence.number);
  const term = terms.batch(sequence.producer);
  const search = { term, from: { major: number, minor: 0 }, limit: 1, throughMajor: number };
  const [hit] = await reader.search(search).catch((caught: unknown) => {
    // The batch is stored, so this must not read as a refusal.
    const { code, reason, hint } = journal.stopped ?? GantryError.from(caught);
    throw new GantryError(code, reason, { hint, retryable: true, outcomeUnknown: true, cause: caught });
  });
  const stored = hit?.records
    .map(decodeEvent)
    .flatMap((event) => (event.case === "batchStored" ? [event.value] : []))
    .find(({ producer }) => asBuffer(producer).equals(sequence.producer));
  if (!stored) throw forgottenBatch(sequence);
  const receipts = decodeReceipts(stored.receipts, state.shard);
  if (receipts.length !== batch.messages.length) {
    throw new GantryError("INVALID_ARGUMENT", `Batch ${number} was first sent with ${receipts.length} messages.`, {
      hint: "Resend a batch unchanged, and give a new batch a new number.",
    });
  }
  return receipts.map((receipt, index) => {
    const resent = batch.messages[index];
    if (receipt) return receipt;
    if (resent instanceof GantryError) return resent;
    return new GantryError("INVALID_ARGUMENT", "The message was refused when its batch was first sent.", {
      hint: "Send it again in a new batch.",
    });
  });
}
