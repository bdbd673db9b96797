/**
 * Commits, rolls back and lists transactions. The first outcome is final: a commit enqueues the half message in the
 * same append as the outcome, and a repeat gets the stored answer.
 */
import { create } from "@bufbuild/protobuf";
import {
  type ListTransactionsRequest,
  type ListTransactionsResponse,
  ListTransactionsResponseSchema,
} from "../../../../gen/gantry/v1/admin_pb.js";
import { type EndTransactionResponse, EndTransactionResponseSchema } from "../../../../gen/gantry/v1/producer_pb.js";
import { Outcome, type Transaction, TransactionSchema } from "../../../../gen/gantry/v1/transaction_pb.js";
import { enqueuedKeysRecords } from "../../state/records/idempotency.js";
import type { MessageBytes } from "../../state/records/run.js";
import type { ShardState } from "../../state/shard-state.js";
import { isParked, type SerialId, type Undecided } from "../../state/transactions.js";
import { type Caller, matchesPattern } from "../../../common/model/access/caller.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { formatMessageId, type MessageId } from "../../../common/model/ids.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import type { Page } from "../../../common/model/shard-api.js";
import type { Space } from "../../log/log-store.js";
import { Enqueuing } from "../send/enqueuing.js";
import { stepRecord } from "../held-records.js";
import { halfIn, type IdHits, type RecordFinder } from "../record-finder.js";
import { formatToken, parseToken } from "../queries/page-token.js";
import type { RecentHalves } from "./recent-halves.js";
import type { Needs } from "../parts.js";

type Deps = Needs<"state" | "journal" | "clock" | "logger"> & {
  reader: Pick<RecordFinder, "byId">;
  space: Space;
  recentHalves: RecentHalves;
};

const READS_AT_ONCE = 8;
/** A commit needs room for its message, and this much more for its framing and a last block. */
const COMMIT_SLACK_BYTES = 64 * 1024;

const NO_MESSAGE: MessageBytes = { bytes: Buffer.alloc(0), start: 0, end: 0 };

function answer(outcome: Outcome, queue: number, offset: number): EndTransactionResponse {
  return create(
    EndTransactionResponseSchema,
    outcome === Outcome.COMMIT ? { queue, offset: BigInt(offset) } : { queue },
  );
}

function checkMayEnd(caller: Caller | undefined, id: MessageId, owner: string, topic: string): void {
  const covers = (pattern: string): boolean => matchesPattern(pattern, topic);
  if (!caller || caller.adminTopics.some(covers) || (caller.name === owner && caller.sendTopics.some(covers))) return;
  const reason = `Principal ${quote(caller.name)} may not settle transaction ${formatMessageId(id)}.`;
  throw new GantryError("PERMISSION_DENIED", reason, {
    hint: "Only its sender can, while it may send to the topic, or an administrator of the topic.",
  });
}

/** Limits how many outcomes are handled at once. Each request is small, but can make the shard read and write 4 MB. */
export function pacedForOutcomes(deps: Deps): Deps {
  const turns = new Semaphore(READS_AT_ONCE);
  const byId = (id: SerialId): Promise<IdHits> =>
    turns.run(async (): Promise<IdHits> => {
      if (deps.journal.isCongested) await deps.journal.committed();
      return deps.reader.byId(id);
    });
  return { ...deps, reader: { byId } };
}

/** Writes the outcome, unless one is written already. The caller waits for the commit point, also after an error. */
export async function endTransaction(
  deps: Deps,
  id: MessageId,
  outcome: Outcome,
  caller?: Caller,
): Promise<EndTransactionResponse> {
  const { state, journal, reader, clock, logger } = deps;
  let undecided = state.transactions.get(id);
  const recent = undecided && !journal.isCongested ? deps.recentHalves.get(undecided) : undefined;
  const found = undecided && !recent ? await reader.byId(id) : undefined;
  // Another outcome may have won during the read.
  if (found) undecided = state.transactions.get(id);
  const topic = undecided && state.topics.byId.get(undecided.topicId);
  if (!undecided || !topic) return repeatOutcome(deps, id, outcome, caller);
  const { queue, plan } = undecided;
  checkMayEnd(caller, id, plan.owner, topic.name);
  const timeMs = journal.stamp(clock.wallMs());
  const enqueuing = new Enqueuing(timeMs);
  // If the message is enqueued although the transaction is undecided, its commit record is damaged. The commit stands.
  const enqueued = found?.enqueued?.message;
  const message = recent ?? enqueued ?? halfIn(found!);
  let offset = enqueued?.offset ?? 0;
  if (outcome === Outcome.COMMIT && !enqueued) {
    if (!message) {
      throw new GantryError("DATA_DAMAGED", `The half message of transaction ${formatMessageId(id)} is damaged.`, {
        hint: "Roll the transaction back, and send the message again.",
      });
    }
    // A commit copies its message. It may use the headroom that sends leave free, but not the reserve file.
    const { spaceShortage, freeBytes } = deps.space;
    if (spaceShortage && freeBytes < message.end - message.start + COMMIT_SLACK_BYTES) throw spaceShortage;
    offset = enqueuing.addHeld(topic, message);
  }
  const step = {
    outcome: enqueued ? Outcome.COMMIT : outcome,
    number: state.transactions.lastStep + 1,
    timeMs,
    group: plan.group,
    owner: plan.owner,
    offset,
  };
  const committed = step.outcome === Outcome.COMMIT ? [{ ...message!, offset }] : [];
  journal.write([
    ...enqueuing.records(),
    ...enqueuedKeysRecords(topic.id, state.shard, clock.wallMs(), committed),
    stepRecord({ topicId: topic.id, queue, id, message: message ?? NO_MESSAGE }, step, state.time),
  ]);
  if (caller && caller.name !== plan.owner) {
    const fields = { principal: caller.name, transaction: formatMessageId(id), topic: topic.name, owner: plan.owner };
    logger.info({ audit: true, ...fields, outcome: Outcome[step.outcome] }, "An administrator settled a transaction");
  }
  return step.outcome === outcome ? answer(outcome, queue, offset) : repeatOutcome(deps, id, outcome, caller);
}

/** Handles a producer's answer "unknown". It is ignored if the transaction has already ended. */
export function answerUnknown(
  state: ShardState,
  id: MessageId,
  caller: Caller | undefined,
  count: (undecided: Undecided) => void,
): EndTransactionResponse {
  const undecided = state.transactions.get(id);
  const topic = undecided && state.topics.byId.get(undecided.topicId);
  if (topic) {
    checkMayEnd(caller, id, undecided.plan.owner, topic.name);
    count(undecided);
  }
  return create(EndTransactionResponseSchema);
}

async function repeatOutcome(
  { state, reader }: Deps,
  id: MessageId,
  outcome: Outcome,
  caller: Caller | undefined,
): Promise<EndTransactionResponse> {
  const steps = (await reader.byId(id)).events.flatMap((event) =>
    event.case === "transactionStep" ? [event.value] : [],
  );
  const first = steps.find((step) => step.outcome !== Outcome.UNSPECIFIED && state.topics.byId.has(step.topicId));
  if (!first) {
    throw new GantryError("TRANSACTION_NOT_FOUND", `There is no transaction ${formatMessageId(id)}.`, {
      hint: "An outcome is remembered for 24 hours. See the open ones with: gantry transaction list",
    });
  }
  checkMayEnd(caller, id, first.owner, state.topics.byId.get(first.topicId)!.name);
  if (first.outcome === outcome) return answer(outcome, first.queue, first.offset);
  const ended = first.outcome === Outcome.COMMIT ? "committed" : "rolled back";
  throw new GantryError("TRANSACTION_CONFLICT", `Transaction ${formatMessageId(id)} was already ${ended}.`, {
    hint: "The first outcome stands: bring the local transaction into line with it.",
  });
}

export function describeTransaction(state: ShardState, undecided: Undecided): Transaction {
  const { epoch, serial, topicId, preparedAtMs, plan } = undecided;
  return create(TransactionSchema, {
    id: formatMessageId({ shard: state.shard, epoch, serial }),
    topic: state.topics.byId.get(topicId)?.name ?? "",
    group: plan.group,
    preparedAtMs: BigInt(preparedAtMs),
    checks: plan.checks,
    parked: isParked(undecided),
  });
}

export function listTransactions(
  state: ShardState,
  request: ListTransactionsRequest,
  page: Page,
): ListTransactionsResponse {
  const [fromEpoch, fromSerial] = parseToken(page.token, 2) as [number, number];
  const response = create(ListTransactionsResponseSchema);
  for (const undecided of state.transactions.all()) {
    const { epoch, serial, topicId, plan } = undecided;
    if (epoch < fromEpoch || (epoch === fromEpoch && serial < fromSerial)) continue;
    if (request.topic !== "" && request.topic !== state.topics.byId.get(topicId)?.name) continue;
    if ((request.group !== "" && request.group !== plan.group) || (request.parkedOnly && !isParked(undecided)))
      continue;
    if (response.transactions.length === page.size) return { ...response, nextPageToken: formatToken(epoch, serial) };
    response.transactions.push(describeTransaction(state, undecided));
  }
  return response;
}
