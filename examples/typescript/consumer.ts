import { setTimeout as sleep } from "node:timers/promises";
import { type Consumer, GantryError, type ReceivedMessage, type ServiceClient } from "gantrymq/v1";
import { settle } from "./connection.js";

type Client = ServiceClient<typeof Consumer>;
type Request = Parameters<Client["pull"]>[0] & { concurrency: number };
type Handler = (message: ReceivedMessage) => Promise<void>;

/** Runs `handle` for each message, `concurrency` at a time. After `stop`, it finishes those that it has been sent. */
export async function consume(stop: AbortSignal, client: Client, request: Request, handle: Handler): Promise<void> {
  const running = new Set<Promise<unknown>>();
  const done: string[] = [];
  let acknowledging: Promise<unknown> = Promise.resolve();
  let members: string[] = [];
  let waiting: ReceivedMessage[] = [];
  const leave = () => void settle(() => client.release({ members, endPull: true }));
  stop.addEventListener("abort", leave);

  async function process(message: ReceivedMessage): Promise<unknown> {
    try {
      await handle(message);
    } catch (error) {
      return settle(() => client.nack({ leases: [message.lease], error: String(error).slice(0, 1000) }));
    }
    // All that finishes during one call goes in the next.
    if (done.push(message.lease) > 1) return;
    acknowledging = acknowledging.then(() => done.splice(0)).then((leases) => settle(() => client.ack({ leases })));
  }

  function startWaiting(): void {
    while (waiting.length > 0 && running.size < request.concurrency) {
      const task: Promise<unknown> = process(waiting.shift()!).then(() => running.delete(task) && startWaiting());
      running.add(task);
    }
  }

  while (!stop.aborted) {
    try {
      // A reconnect must not bring a deleted group back.
      for await (const response of client.pull({ ...request, mustExist: members.length > 0 })) {
        if (response.members.length > 0) members = response.members;
        if (response.members.length > 0 && stop.aborted) leave();
        const withdrawn = new Set(response.withdrawnLeases);
        waiting = waiting.filter(({ lease }) => !withdrawn.has(lease)).concat(response.messages);
        startWaiting();
      }
    } catch (error) {
      waiting = []; // Their leases ended with the stream.
      if (!(error instanceof GantryError && error.retryable)) throw error;
      console.error("reconnecting:", error.message);
      await Promise.all([...running, sleep(1000)]); // The next pull may bring the same order keys.
    }
  }
}
