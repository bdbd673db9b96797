import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { Outcome, type Producer, type SendResult, type ServiceClient } from "gantrymq/v1";
import { retry } from "./connection.js";

type Client = ServiceClient<typeof Producer>;

/**
 * Stores a batch, and resolves once it is on disk. It is retried, so a message with no idempotency key gets a random
 * one. After an error, part of the batch may be stored: only keys of your own make it safe to repeat.
 * For speed, put hundreds of messages in a batch, and keep several batches in flight.
 */
export async function send(client: Client, request: Parameters<Client["send"]>[0]): Promise<SendResult[]> {
  const messages = request.messages?.map((each) => ({ ...each, idempotencyKey: each.idempotencyKey || randomUUID() }));
  // A half message needs no key: a spare one is rolled back.
  const keyed = request.transaction ? request : ({ ...request, messages } as typeof request);
  const { results } = await retry(500, () => client.send(keyed, { waitForReady: true }));
  const index = results.findIndex(({ error }) => error);
  if (index >= 0) throw new Error(`Message ${index} was not stored.`, { cause: results[index]!.error });
  return results;
}

/** Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands. */
const outcomes = new Map<string, Outcome>();

/** Fails a commit if a check-back has rolled the transaction back first. Undo your work then. */
export async function endTransaction(client: Client, id: string, wanted: Outcome): Promise<void> {
  if (!outcomes.has(id)) outcomes.set(id, wanted);
  if (wanted === Outcome.COMMIT && outcomes.get(id) !== wanted) throw new Error(`Transaction ${id} was rolled back.`);
  await retry(500, () => client.endTransaction({ id, outcome: outcomes.get(id) }, { waitForReady: true }));
}

/** Rolls back each transaction of the group that has no outcome when the broker asks about it. */
export async function answerCheckBacks(stop: AbortSignal, client: Client, group: string): Promise<void> {
  while (!stop.aborted) {
    try {
      for await (const { transaction } of client.checkTransactions({ group }, { signal: stop })) {
        if (transaction) await endTransaction(client, transaction.id, Outcome.ROLLBACK);
      }
    } catch (error) {
      if (stop.aborted) return;
      console.error("reconnecting:", String(error));
      await sleep(1000);
    }
  }
}
