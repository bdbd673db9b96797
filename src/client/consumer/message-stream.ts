/** `client.messages()`: a consumer that yields each message to a loop, which settles it by hand. */
import { checkFields, flag, invalid, type Rules, text, waitMs } from "../../common/model/check.js";
import type { Connection } from "../connection/connection.js";
import type { Scheduler } from "./scheduler.js";
import { CONSUME_RULES, GroupMember } from "./group-member.js";
import { deferral, failure, failureOf } from "./handler-errors.js";
import { refusalOf } from "../messages/checked-json.js";
import { DeliveredMessage, type LeasedRun, leaseLost, RUNNING } from "./leased-run.js";
import type { CloseOptions, ConsumeOptions, LeasedMessage, MessageStream, NackOptions } from "../types.js";
import { type Deferred, deferred, ignore } from "../waiting.js";
import type { Replies } from "./replies.js";
import type { Job } from "./work-queue.js";

const CONCURRENCY = 16;
const LEFT_LOOP = "The loop was left, by a throw, a break or a return, before it had settled this message.";
const DONE: IteratorReturnResult<undefined> = { done: true, value: undefined };

const NACK_RULES: Rules<NackOptions> = {
  error: (value: unknown, field: string): void => (value instanceof Error ? undefined : text(value, field)),
  delayMs: waitMs,
  giveUp: flag,
};

/** Jobs whose `ack` had to wait for a reply. */
const acknowledged: WeakSet<Job> = new WeakSet();

type Settling = Pick<LeasedMessage, "ack" | "nack" | "defer" | "release">;

/** The methods that settle it stay out of its data, and work when detached from it. */
class SettleableMessage extends DeliveredMessage implements LeasedMessage {
  readonly #settling: Settling;

  constructor(run: LeasedRun, index: number, settling: Settling) {
    super(run, index);
    this.#settling = settling;
  }

  get ack(): Settling["ack"] {
    return this.#settling.ack;
  }

  get nack(): Settling["nack"] {
    return this.#settling.nack;
  }

  get defer(): Settling["defer"] {
    return this.#settling.defer;
  }

  get release(): Settling["release"] {
    return this.#settling.release;
  }
}

/** Gives the job's message the methods that settle it. */
function leasedMessageOf(job: Job, scheduler: Scheduler, replies: Replies): LeasedMessage {
  const { run, from: index } = job.spans[0]!;
  let settledBy: string | undefined;
  const settle = (name: string, act: () => void): Promise<void> => {
    if (settledBy === name) return job.outcome!.promise;
    if (settledBy)
      return Promise.reject(invalid(`The message was already settled by ${settledBy}().`, "Settle it once."));
    settledBy = name;
    const nowMs = scheduler.expire(job);
    const outcome = (job.outcome = deferred());
    if (run.states[index] === RUNNING) act();
    else outcome.reject(run.lossOf(index)?.error ?? leaseLost("it has ended"));
    scheduler.finish(job, nowMs);
    return outcome.promise;
  };
  const nack = (options: NackOptions = {}): Promise<void> => {
    checkFields("the options of nack", options, NACK_RULES);
    const { error = "", delayMs } = options;
    const giveUp = options.giveUp ?? (delayMs === undefined && error === refusalOf(message));
    if (giveUp && delayMs !== undefined) throw invalid("nack cannot have both giveUp and delayMs.", "Leave one out.");
    const how = failure(typeof error === "string" ? error : error.message, delayMs, giveUp);
    return settle("nack", (): void => scheduler.leases.nack(job, how));
  };
  const ack = (): Promise<void> => settle("ack", (): void => scheduler.leases.ack(job));
  let acking: Promise<void> | undefined;
  const ackAfterReply = (): Promise<void> => {
    acking = replies.storing(job.spans)?.then(ack, (error: Error): never => {
      nack({ error }).catch(ignore);
      throw error;
    });
    acking?.catch(ignore);
    if (acking) acknowledged.add(job);
    return acking ?? ack();
  };
  const message = new SettleableMessage(run, index, {
    ack: (): Promise<void> => acking ?? ackAfterReply(),
    nack,
    defer(delayMs: number): Promise<void> {
      waitMs(delayMs, "delayMs");
      return settle("defer", (): void => scheduler.leases.nack(job, deferral(delayMs)));
    },
    release: (): Promise<void> => settle("release", (): void => scheduler.leases.release(job)),
  });
  return message;
}

export function messageStream(connection: Connection, options: ConsumeOptions): MessageStream {
  checkFields("the options of messages", options, CONSUME_RULES, ["topic", "group"]);
  const askers: Deferred<IteratorResult<LeasedMessage, undefined>>[] = [];
  /** What the loop's body is working on: yielded, with the next one not yet asked for. */
  let current: { job: Job; message: LeasedMessage } | undefined;
  let isClosing = false;
  const member: GroupMember = new GroupMember(connection, options, {
    concurrency: options.concurrency ?? CONCURRENCY,
    batchSize: 1,
    wantsWork: (): boolean => askers.length > 0,
    start(job: Job, scheduler: Scheduler): void {
      current = { job, message: leasedMessageOf(job, scheduler, member.replies) };
      askers.shift()!.resolve({ done: false, value: current.message });
    },
  });
  const { scheduler } = member;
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
      scheduler.pump();
      return asker.promise;
    },
    /**
     * Whoever leaves the loop will not settle what it left behind, so nothing waits for that. JavaScript calls this in
     * the same way for a throw, a break and a return. So the message in hand has failed, unless the program is stopping.
     */
    async return(): Promise<typeof DONE> {
      const failed = isClosing || options.signal?.aborted ? undefined : current;
      const refusal = failed && refusalOf(failed.message);
      const closing = consumer.close();
      for (const job of scheduler.running()) {
        // It has been acknowledged, and only waits for its reply to be stored.
        if (acknowledged.has(job)) continue;
        if (job === failed?.job) scheduler.leases.nack(job, refusal ? failureOf(refusal) : failure(LEFT_LOOP));
        else scheduler.leases.release(job);
        job.spans[0]!.run.lose(job.spans[0]!.from, leaseLost("the loop was left before it was settled"));
        scheduler.finish(job);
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
