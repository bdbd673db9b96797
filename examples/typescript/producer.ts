import { setTimeout as sleep } from "node:timers/promises";
import { Outcome, type Producer, type SendResult, type ServiceClient } from "gantrymq/v1";
import { retry } from "./connection.js";

type Client = ServiceClient<typeof Producer>;

/**
 * Stores a batch, and resolves once it is on disk. It is retried, so give a message an idempotency key if it must not
 * be stored twice. For speed, put hundreds of messages in a batch, and keep several batches in flight.
 */
export async function send(client: Client, request: Parameters<Client["send"]>[0]): Promise<SendResult[]> {
  const { results } = await retry(500, () => client.send(request, { waitForReady: true }));
  const index = results.findIndex(({ error }) => error);
  if (index >= 0) throw new Error(`Message ${index} was not stored.`, { cause: results[index]!.error });
  return results;
}

/** Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands. */
const outcomes = new Map<string, Outcome>();

export async function endTransaction(client: Client, id: string, wanted: Outcome): Promise<void> {
  if (!outcomes.has(id)) outcomes.set(id, wanted);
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
