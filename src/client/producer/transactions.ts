/** Commits and rollbacks. Those made in one turn of the event loop share a call, which costs far more than they do. */
import {
  type EndTransactionRequest as Request,
  EndTransactionRequestSchema,
  type EndTransactionResult,
  Producer,
} from "../../../gen/gantry/v1/producer_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { errorFromProto } from "../../common/model/encoding/error-proto.js";
import { type GantryError, withOutcome } from "../../common/model/errors.js";
import { parseMessageId } from "../../common/model/ids.js";
import { LIMITS } from "../../common/model/limits.js";
import { checkFields, text } from "../../common/model/check.js";
import { CALL_RULES } from "../options.js";
import type { Connection } from "../connection/connection.js";
import { isTransient } from "../connection/failures.js";
import { OutcomeStream, PATIENCE_MS } from "./outcome-stream.js";
import type { CallOptions, CheckAnswer } from "../types.js";
import { type Deferred, deferred } from "../waiting.js";

const OUTCOMES = { commit: Outcome.COMMIT, rollback: Outcome.ROLLBACK, unknown: Outcome.UNKNOWN } as const;

type Result = Pick<EndTransactionResult, "queue" | "offset" | "error">;

interface Batch {
  readonly requests: Request[];
  readonly results: Deferred<Result[]>;
}

interface Traffic {
  /** By shard, timeout, and whether the batch may go on a stream. */
  readonly batches: Map<string, Batch>;
  /** By shard. */
  readonly streams: Map<number, OutcomeStream>;
}

const traffic: WeakMap<Connection, Traffic> = new WeakMap();

async function send(
  connection: Connection,
  requests: Request[],
  options: CallOptions,
  shard?: number,
  mayBeStored: boolean = false,
): Promise<Result[]> {
  const { endTransaction: one, endTransactions: many } = Producer.method;
  if (requests.length === 1) return [await connection.call(one, requests[0]!, options, shard)];
  let outcomeWasUnknown = mayBeStored;
  const noteUnknownOutcome = (): void => void (outcomeWasUnknown = true);
  const { results } = await connection.call(many, { transactions: requests }, options, shard, noteUnknownOutcome);
  // An earlier try may have stored what this one refuses.
  for (const { error } of results) if (error && outcomeWasUnknown) error.outcomeUnknown = true;
  return results;
}

async function sendByStream(
  connection: Connection,
  requests: Request[],
  options: CallOptions,
  shard: number,
): Promise<Result[]> {
  const { timeoutMs = connection.timeoutMs } = options;
  const deadlineMs = performance.now() + timeoutMs;
  const { streams } = traffic.get(connection)!;
  if (!streams.has(shard)) streams.set(shard, new OutcomeStream(connection, shard));
  // A call must still have time after the stream has been given up.
  const answer = requests.length > 1 && timeoutMs >= 4 * PATIENCE_MS && streams.get(shard)!.trySend(requests);
  if (!answer) return send(connection, requests, options, shard);
  const results = await answer;
  if (results?.length === requests.length) return results;
  const leftMs = Math.max(1, Math.floor(deadlineMs - performance.now()));
  return send(connection, requests, { timeoutMs: leftMs }, shard, true).catch((error: GantryError): never => {
    throw withOutcome(error, true);
  });
}

async function sendWithOthers(
  connection: Connection,
  request: Request,
  options: CallOptions,
  shard: number,
  mayStream: boolean,
): Promise<Result> {
  if (!traffic.has(connection)) traffic.set(connection, { batches: new Map(), streams: new Map() });
  const { batches } = traffic.get(connection)!;
  const key = `${shard} ${options.timeoutMs} ${mayStream}`;
  if (!batches.has(key)) {
    const opened: Batch = { requests: [], results: deferred() };
    batches.set(key, opened);
    setImmediate((): void => {
      if (batches.get(key) === opened) batches.delete(key);
      const sending = (mayStream ? sendByStream : send)(connection, opened.requests, options, shard);
      sending.then(opened.results.resolve, opened.results.reject);
    });
  }
  const { requests, results } = batches.get(key)!;
  const place = requests.push(request) - 1;
  if (requests.length === LIMITS.outcomesPerCall) batches.delete(key);
  return (await results.promise)[place]!;
}

/** `topic` is that of the half message, if it is known. */
export async function endTransaction(
  connection: Connection,
  id: string,
  outcome: CheckAnswer,
  options: CallOptions = {},
  topic?: string,
): Promise<{ queue: number; offset: number | undefined }> {
  text(id, "The transaction's id");
  checkFields("the call's options", options, CALL_RULES);
  const request = { $typeName: EndTransactionRequestSchema.typeName, id, outcome: OUTCOMES[outcome] };
  const shard = parseMessageId(id)?.shard;
  const { timeoutMs = connection.timeoutMs } = options;
  const deadlineMs = performance.now() + timeoutMs;
  const mayStream = topic !== undefined && connection.routes.cached(topic)?.mixedBatches === true;
  // A signal must cancel no other caller's outcome.
  let result =
    options.signal || shard === undefined
      ? (await send(connection, [request], options, shard))[0]!
      : await sendWithOthers(connection, request, { timeoutMs: options.timeoutMs }, shard, mayStream);
  const failure = result.error && errorFromProto(result.error);
  if (failure) {
    const leftMs = Math.floor(deadlineMs - performance.now());
    if (!isTransient(failure) || leftMs < 1) throw failure;
    // The retry is a call of its own, so it does not hold up the other outcomes of the batch.
    const again = send(connection, [request], { timeoutMs: leftMs }, shard).catch((error: GantryError): never => {
      throw withOutcome(error, error.outcomeUnknown || failure.outcomeUnknown);
    });
    result = (await again)[0]!;
  }
  const { queue, offset } = result;
  return { queue, offset: offset === undefined ? undefined : Number(offset) };
}
