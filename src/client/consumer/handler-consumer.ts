/** `client.consume()` and `client.consumeBatches()`: consumers that settle each message by what a handler did. */
import { LIMITS } from "../../common/model/limits.js";
import { callback, checkFields, integer } from "../../common/model/check.js";
import type { Connection } from "../connection/connection.js";
import type { Scheduler, Worker } from "./scheduler.js";
import { asError } from "../connection/failures.js";
import { CONSUME_RULES, GroupMember } from "./group-member.js";
import { type Failure, failure, failureOf, RetryLaterError } from "./handler-errors.js";
import { appendSpan, DeliveredMessage, partsIn, RUNNING, type Span } from "./leased-run.js";
import { InvalidBodyError } from "../messages/checked-json.js";
import { activeTracing } from "../tracing.js";
import type { BatchHandler, ConsumeBatchesOptions, ConsumeOptions, Consumer, Delivery, Handler } from "../types.js";
import type { Job, JobPart } from "./work-queue.js";

const BATCH_SIZE = 100;

/** A message whose body failed its schema, and the messages before it in its batch. */
interface Refusal {
  readonly error: InvalidBodyError;
  readonly culprit: JobPart;
  readonly before: JobPart;
}

function deliveryOf({ spans }: JobPart): Delivery {
  return new DeliveredMessage(spans[0]!.run, spans[0]!.from);
}

function deliveriesOf({ spans }: JobPart): Delivery[] {
  const deliveries: Delivery[] = [];
  for (const { run, from, to } of spans)
    for (let index = from; index < to; index++) deliveries.push(new DeliveredMessage(run, index));
  return deliveries;
}

/** Undefined unless `thrown` is about the body of one of these messages. */
function refusalIn({ spans }: JobPart, thrown: unknown): Refusal | undefined {
  if (!(thrown instanceof InvalidBodyError)) return undefined;
  const before: Span[] = [];
  for (const { run, from, to } of spans) {
    for (let index = from; index < to; index++) {
      const culprit = { spans: [{ run, from: index, to: index + 1 }] };
      if (deliveryOf(culprit).id === thrown.messageId) return { error: thrown, culprit, before: { spans: before } };
      appendSpan(before, run, index, index + 1);
    }
  }
  return undefined;
}

function isThenable(value: unknown): boolean {
  return typeof (value as PromiseLike<unknown> | null | undefined)?.then === "function";
}

/** Calls a handler for each job, and settles the job's leases by what it did. */
class HandlerWorker<Input extends Delivery | Delivery[]> implements Worker {
  readonly member: GroupMember;
  readonly concurrency: number;

  /** `prepare` makes messages into what `handler` takes. */
  constructor(
    connection: Connection,
    options: ConsumeOptions,
    readonly batchSize: number,
    private readonly prepare: (part: JobPart) => Input,
    private readonly handler: (input: Input) => unknown,
  ) {
    this.concurrency = options.concurrency ?? 1;
    this.member = new GroupMember(connection, options, this);
  }

  wantsWork(): boolean {
    return true;
  }

  start(job: Job, scheduler: Scheduler): void {
    let result: unknown;
    try {
      while (!isThenable((result = this.call(job)))) if (!scheduler.succeed(job, this.batchSize === 1)) return;
    } catch (thrown) {
      result = Promise.reject(thrown);
    }
    this.awaitResult(job, result);
  }

  /** A handler is not done until its replies are stored. */
  private call(part: JobPart): unknown {
    const { replies } = this.member;
    const result = this.callHandler(part);
    return isThenable(result) ? result : replies.storing(part.spans);
  }

  private callHandler(part: JobPart): unknown {
    const { handler } = this;
    const input = this.prepare(part);
    const tracing = activeTracing();
    if (!tracing) return handler(input);
    const { source } = part.spans[0]!.run.member.settler;
    return tracing.process(source, [input].flat() as Delivery[], handler.bind(undefined, input));
  }

  /** This is separate from `start`, so that a handler which returns at once pays for no closure. */
  private awaitResult(job: Job, result: unknown): void {
    Promise.resolve(result).then(
      (): void => this.succeedAfterReplies(job),
      (thrown: unknown): void => this.fail(job, job, thrown),
    );
  }

  private succeedAfterReplies(job: Job): void {
    const storing = this.member.replies.storing(job.spans);
    if (storing) this.awaitResult(job, storing);
    else this.member.scheduler.succeed(job, false);
  }

  /** The handler threw for `part`. */
  private fail(job: Job, part: JobPart, thrown: unknown): void {
    const refusal = refusalIn(part, thrown);
    if (refusal) return void this.refuse(job, refusal);
    // The body of some other message, such as one that the handler read, is no reason to give up on these.
    this.nack(job, part, thrown, thrown instanceof InvalidBodyError ? failure(thrown.message) : failureOf(thrown));
  }

  /** A sequence is settled in order, so the messages before the culprit first get a call of their own. */
  private async refuse(job: Job, { error, culprit, before }: Refusal): Promise<void> {
    const { scheduler } = this.member;
    scheduler.expire(job);
    const earlier = { spans: partsIn(RUNNING, before.spans) };
    // The second call emits them anew.
    for (const { run, from, to } of earlier.spans) run.emitted?.fill(undefined, from, to);
    try {
      if (earlier.spans.length > 0) await this.call(earlier);
      await this.member.replies.storing(earlier.spans);
    } catch (thrown) {
      return this.fail(job, earlier, thrown);
    }
    scheduler.expire(job);
    scheduler.leases.ack(earlier);
    this.nack(job, culprit, error, failureOf(error));
  }

  /** Fails `part`, and hands the rest of the job back at no cost in attempts. */
  private nack(job: Job, part: JobPart, thrown: unknown, how: Failure): void {
    const { scheduler, report } = this.member;
    const lost = part.spans[0]!.run.lossOf(part.spans[0]!.from)?.error;
    const wasAborted = lost !== undefined && (thrown === lost || asError(thrown).name === "AbortError");
    scheduler.leases.nack(part, how);
    if (part !== job) scheduler.leases.release(job);
    if (!wasAborted && !how.isDeferral && !(thrown instanceof RetryLaterError))
      report(asError(thrown), deliveryOf(part));
    scheduler.finish(job);
  }
}

export function consume(connection: Connection, options: ConsumeOptions, handler: Handler): Consumer {
  checkFields("the options of consume", options, CONSUME_RULES, ["topic", "group"]);
  callback(handler, "The handler");
  return new HandlerWorker(connection, options, 1, deliveryOf, handler).member.start();
}

export function consumeBatches(
  connection: Connection,
  options: ConsumeBatchesOptions,
  handler: BatchHandler,
): Consumer {
  const rules = { ...CONSUME_RULES, batchSize: integer(1, LIMITS.pullMessages) };
  checkFields("the options of consumeBatches", options, rules, ["topic", "group"]);
  callback(handler, "The handler");
  return new HandlerWorker(connection, options, options.batchSize ?? BATCH_SIZE, deliveriesOf, handler).member.start();
}
