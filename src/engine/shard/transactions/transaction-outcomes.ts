/**
 * Commits, rolls back and lists transactions. The first outcome is final: a commit enqueues the half message in the
 * same append as the outcome, and a repeat gets the stored answer. A transaction of several messages is one half message
 * that carries the others, and its commit emits them in that append too.
 */
import { create } from "@bufbuild/protobuf";
import type { TopicBatch as PackedBatch } from "../../../../gen/gantry/store/v1/records_pb.js";
import {
  type ListTransactionsRequest,
  type ListTransactionsResponse,
  ListTransactionsResponseSchema,
} from "../../../../gen/gantry/v1/admin_pb.js";
import { type EndTransactionResponse, EndTransactionResponseSchema } from "../../../../gen/gantry/v1/producer_pb.js";
import { Outcome, type Transaction, TransactionSchema } from "../../../../gen/gantry/v1/transaction_pb.js";
import type { Emitter } from "../outbox/emitter.js";
import type { OutboxRelay } from "../outbox/outbox-relay.js";
import { scanMessage } from "../../../common/model/encoding/message-scan.js";
import { unpackTopicBatch } from "../../../common/model/encoding/topic-batches.js";
import type { EventInit } from "../../state/records/records.js";
import type { TopicState } from "../../state/topics.js";
import { enqueuedKeysRecords } from "../../state/records/idempotency.js";
import type { MessageBytes, StoredMessage } from "../../state/records/run.js";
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
import type { RecordFinder } from "../record-finder.js";
import { halfIn, othersIn, type IdHits } from "../record-hits.js";
import { formatToken, parseToken } from "../queries/page-token.js";
import type { RecentHalves } from "./recent-halves.js";
import type { Needs } from "../parts.js";

type Deps = Needs<"state" | "journal" | "clock" | "logger"> & {
  reader: Pick<RecordFinder, "byId">;
  space: Space;
  recentHalves: RecentHalves;
  emitter: Emitter;
};

const READS_AT_ONCE = 8;
/** A commit needs room for its message, and this much more for its framing and a last block. */
const COMMIT_SLACK_BYTES = 64 * 1024;

const NO_MESSAGE: MessageBytes = { bytes: Buffer.alloc(0), start: 0, end: 0 };

function answer(outcome: Outcome, queue: number, offset: number): EndTransactionResponse {
  return create(
    EndTransactionResponseSchema,
    outcome === Outcome.COMMIT && offset >= 0 ? { queue, offset: BigInt(offset) } : { queue },
  );
}

function checkMayEnd(caller: Caller | undefined, id: MessageId, owner: string, ...topics: string[]): void {
  if (!caller) return;
  const patterns = caller.name === owner ? [...caller.adminTopics, ...caller.sendTopics] : caller.adminTopics;
  if (topics.every((topic) => patterns.some((pattern) => matchesPattern(pattern, topic)))) return;
  const reason = `Principal ${quote(caller.name)} may not settle transaction ${formatMessageId(id)}.`;
  throw new GantryError("PERMISSION_DENIED", reason, {
    hint: "Only its sender can, while it may send to its topics, or an administrator of them all.",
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

/** A commit whose messages have their places. `write` appends them, with the commit's own records. */
interface Commit {
  /** Of the half message, or -1 if it is delayed. */
  readonly offset: number;
  write(records: readonly EventInit[]): void;
}

/** A commit copies its messages. It may use the headroom that sends leave free, but not the reserve file. */
function checkSpace({ spaceShortage, freeBytes }: Space, bytes: number): void {
  if (spaceShortage && freeBytes < bytes + COMMIT_SLACK_BYTES) throw spaceShortage;
}

function commitOne({ journal, space }: Deps, topic: TopicState, message: StoredMessage, timeMs: number): Commit {
  checkSpace(space, message.end - message.start);
  const enqueuing = new Enqueuing(timeMs);
  const offset = enqueuing.addHeld(topic, message);
  return { offset, write: (records) => journal.write([...enqueuing.records(), ...records]) };
}

function commitSeveral(
  { emitter, space }: Deps,
  topic: TopicState,
  message: StoredMessage,
  packed: readonly PackedBatch[],
): Commit {
  const { bytes, start, end, epoch, serial } = message;
  checkSpace(
    space,
    packed.reduce((sum, { messages }) => sum + messages.length, end - start),
  );
  const others = packed.map(unpackTopicBatch);
  emitter.checkRoom(others);
  const { draft, writeWith } = emitter.begin(others, { transaction: { epoch, serial } });
  return { offset: draft.addCommitted(topic, message, scanMessage(bytes, start, end)), write: writeWith };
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
  checkMayEnd(caller, id, plan.owner, topic.name, ...plan.otherTopics);
  const timeMs = journal.stamp(clock.wallMs());
  // If the message is stored although the transaction is undecided, its commit record is damaged. The commit stands.
  const enqueued = found?.enqueued?.message;
  const isStored = enqueued !== undefined || found?.events.some((event) => event.case === "delayed");
  const message = recent?.message ?? enqueued ?? halfIn(found!);
  let commit: Commit | undefined;
  if (outcome === Outcome.COMMIT && !isStored) {
    if (!message) {
      throw new GantryError("DATA_DAMAGED", `The half message of transaction ${formatMessageId(id)} is damaged.`, {
        hint: "Roll the transaction back, and send the message again.",
      });
    }
    const others = recent?.others ?? othersIn(found!);
    commit = plan.messages > 0 ? commitSeveral(deps, topic, message, others) : commitOne(deps, topic, message, timeMs);
  }
  const offset = commit?.offset ?? enqueued?.offset ?? (isStored ? -1 : 0);
  const step = {
    outcome: isStored ? Outcome.COMMIT : outcome,
    number: state.transactions.lastStep + 1,
    timeMs,
    group: plan.group,
    owner: plan.owner,
    offset,
  };
  const committed = step.outcome === Outcome.COMMIT && offset >= 0 ? [{ ...message!, offset }] : [];
  const records = [
    ...enqueuedKeysRecords(topic.id, state.shard, clock.wallMs(), committed),
    stepRecord({ topicId: topic.id, queue, id, message: message ?? NO_MESSAGE }, step, state.time),
  ];
  if (commit) commit.write(records);
  else journal.write(records);
  if (caller && caller.name !== plan.owner) {
    const fields = { principal: caller.name, transaction: formatMessageId(id), topic: topic.name, owner: plan.owner };
    logger.info({ audit: true, ...fields, outcome: Outcome[step.outcome] }, "An administrator settled a transaction");
  }
  return step.outcome === outcome ? answer(outcome, queue, offset) : repeatOutcome(deps, id, outcome, caller);
}

/** A commit is answered only once every message is on its shard, so that its caller can find or cancel any of them. */
export async function awaitMessages(state: ShardState, relay: OutboxRelay, id: MessageId): Promise<void> {
  const unsent = await relay.waitFor(state.outbox.ofTransaction(id));
  if (!unsent) return;
  const reason = `Transaction ${formatMessageId(id)} is committed, but shard ${unsent.shard} has yet to store its part.`;
  throw new GantryError("UNAVAILABLE", reason, {
    hint: "It will as soon as it can. Commit again to wait for that.",
    retryable: true,
    outcomeUnknown: true,
  });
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
    checkMayEnd(caller, id, undecided.plan.owner, topic.name, ...undecided.plan.otherTopics);
    count(undecided);
  }
  return create(EndTransactionResponseSchema);
}

async function repeatOutcome(
  { state, journal, reader }: Deps,
  id: MessageId,
  outcome: Outcome,
  caller: Caller | undefined,
): Promise<EndTransactionResponse> {
  journal.proveLeadFor(id);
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
    otherMessages: Math.max(0, plan.messages - 1),
    otherTopics: plan.otherTopics,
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
