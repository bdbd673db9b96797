import { checkFields, flag, invalid, type Rules, text, waitMs } from "../../common/model/check.js";
import type { Connection } from "../connection/connection.js";
import type { Dispatcher } from "./dispatcher.js";
import { CONSUME_RULES, GroupMember } from "./group-member.js";
import { failure } from "./handler-errors.js";
import { leaseLost, SettleableMessage } from "./lease.js";
import type { CloseOptions, ConsumeOptions, LeasedMessage, MessageStream, NackOptions } from "../types.js";
import { type Deferred, deferred } from "../waiting.js";
import type { Job } from "./work-queue.js";

const CONCURRENCY = 16;
const LEFT_LOOP = "The loop was left, by a throw, a break or a return, before it had settled this message.";
const DONE: IteratorReturnResult<undefined> = { done: true, value: undefined };

const NACK_RULES: Rules<NackOptions> = {
  error: (value: unknown, field: string): void => (value instanceof Error ? undefined : text(value, field)),
  delayMs: waitMs,
  giveUp: flag,
};

/** Gives the job's message the methods that settle it. They stay out of its data, and work when detached from it. */
function lend(job: Job, dispatcher: Dispatcher): LeasedMessage {
  const lease = job.leases[0]!;
  let settledBy: string | undefined;
  const settle = (name: string, act: () => void): Promise<void> => {
    if (settledBy === name) return lease.outcome!.promise;
    if (settledBy)
      return Promise.reject(invalid(`The message was already settled by ${settledBy}().`, "Settle it once."));
    settledBy = name;
    const nowMs = dispatcher.expire(job);
    const outcome = (lease.outcome = deferred());
    if (lease.state === "running") act();
    else outcome.reject(lease.lost ?? leaseLost("it has ended"));
    dispatcher.finish(job, nowMs);
    return outcome.promise;
  };
  const nack = (options: NackOptions = {}): Promise<void> => {
    checkFields("the options of nack", options, NACK_RULES);
    const { error = "", delayMs, giveUp } = options;
    if (giveUp && delayMs !== undefined) throw invalid("nack cannot have both giveUp and delayMs.", "Leave one out.");
    const how = failure(typeof error === "string" ? error : error.message, delayMs, giveUp);
    return settle("nack", (): void => dispatcher.book.nack([lease], how));
  };
  return new SettleableMessage(lease, {
    ack: (): Promise<void> => settle("ack", (): void => dispatcher.book.ack(lease)),
    nack,
    release: (): Promise<void> => settle("release", (): void => dispatcher.book.release([lease])),
  });
}

export function messageStream(connection: Connection, options: ConsumeOptions): MessageStream {
  checkFields("the options of messages", options, CONSUME_RULES, ["topic", "group"]);
  const askers: Deferred<IteratorResult<LeasedMessage, undefined>>[] = [];
  /** What the loop's body is working on: yielded, with the next one not yet asked for. */
  let current: Job | undefined;
  let isClosing = false;
  const member = new GroupMember(connection, options, {
    concurrency: options.concurrency ?? CONCURRENCY,
    batchSize: 1,
    wantsWork: (): boolean => askers.length > 0,
    start(job: Job, dispatcher: Dispatcher): void {
      askers.shift()!.resolve({ done: false, value: lend(job, dispatcher) });
      current = job;
    },
  });
  const { dispatcher } = member;
  const consumer = member.start();
  let isOver = false;
  const ending = consumer.closed.then((): typeof DONE => DONE);
  const end = (): void => {
    isOver = true;
    for (const asker of askers.splice(0)) ending.then(asker.resolve, asker.reject);
  };
  ending.then(end, end);

  const iterator: AsyncIterator<LeasedMessage, undefined> = {
    next(): Promise<IteratorResult<LeasedMessage, undefined>> {
      current = undefined;
      if (isOver) return ending;
      const asker = deferred<IteratorResult<LeasedMessage, undefined>>();
      askers.push(asker);
      dispatcher.pump();
      return asker.promise;
    },
    /**
     * Whoever leaves the loop will not settle what it left behind, so nothing waits for that. JavaScript calls this in
     * the same way for a throw, a break and a return. So the message in hand has failed, unless the program is stopping.
     */
    async return(): Promise<typeof DONE> {
      const failed = isClosing || options.signal?.aborted ? undefined : current;
      const closing = consumer.close();
      for (const job of dispatcher.running()) {
        const lease = job.leases[0]!;
        if (job === failed) dispatcher.book.nack([lease], failure(LEFT_LOOP));
        else dispatcher.book.release([lease]);
        lease.lose(lease.lost ?? leaseLost("the loop was left before it was settled"));
        dispatcher.finish(job);
      }
      await closing;
      return DONE;
    },
  };
  const close = (closeOptions?: CloseOptions): Promise<void> => {
    isClosing = true;
    return consumer.close(closeOptions);
  };
  return { ...consumer, close, [Symbol.asyncIterator]: (): typeof iterator => iterator };
}
