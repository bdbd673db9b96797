import { LIMITS } from "../../common/model/limits.js";
import { callback, checkFields, integer } from "../../common/model/check.js";
import type { Connection } from "../connection/connection.js";
import type { Scheduler } from "./scheduler.js";
import { asError } from "../connection/failures.js";
import { CONSUME_RULES, GroupMember } from "./group-member.js";
import { failureOf, RetryLaterError } from "./handler-errors.js";
import { DeliveredMessage } from "./leased-run.js";
import { activeTracing } from "../tracing.js";
import type { BatchHandler, ConsumeBatchesOptions, ConsumeOptions, Consumer, Delivery, Handler } from "../types.js";
import type { Job } from "./work-queue.js";

const BATCH_SIZE = 100;

function deliveryOf({ spans }: Job): Delivery {
  return new DeliveredMessage(spans[0]!.run, spans[0]!.from);
}

function deliveriesOf({ spans }: Job): Delivery[] {
  const deliveries: Delivery[] = [];
  for (const { run, from, to } of spans)
    for (let index = from; index < to; index++) deliveries.push(new DeliveredMessage(run, index));
  return deliveries;
}

function isThenable(value: unknown): boolean {
  return typeof (value as PromiseLike<unknown> | null | undefined)?.then === "function";
}

/** `prepare` makes a job into what `handler` takes. */
function startMember<Input extends Delivery | Delivery[]>(
  connection: Connection,
  options: ConsumeOptions,
  batchSize: number,
  prepare: (job: Job) => Input,
  handler: (input: Input) => unknown,
): Consumer {
  const succeed = (job: Job, scheduler: Scheduler): void => {
    const nowMs = scheduler.expire(job);
    scheduler.leases.ack(job);
    scheduler.finish(job, nowMs);
  };
  const fail = (job: Job, scheduler: Scheduler, thrown: unknown): void => {
    const lost = job.spans[0]!.run.lossOf(job.spans[0]!.from)?.error;
    const wasAborted = lost !== undefined && (thrown === lost || asError(thrown).name === "AbortError");
    scheduler.leases.nack(job, failureOf(thrown));
    if (!wasAborted && !(thrown instanceof RetryLaterError)) member.report(asError(thrown), deliveryOf(job));
    scheduler.finish(job);
  };
  // Apart from `start`, so that a handler which returns at once pays for no closure.
  const awaitResult = (job: Job, scheduler: Scheduler, result: unknown): void => {
    Promise.resolve(result).then(
      (): void => succeed(job, scheduler),
      (thrown: unknown): void => fail(job, scheduler, thrown),
    );
  };
  const member: GroupMember = new GroupMember(connection, options, {
    concurrency: options.concurrency ?? 1,
    batchSize,
    wantsWork: (): boolean => true,
    start(job: Job, scheduler: Scheduler): void {
      let result: unknown;
      try {
        const input = prepare(job);
        const tracing = activeTracing();
        result = tracing
          ? tracing.process(
              job.spans[0]!.run.member.settler.source,
              [input].flat() as Delivery[],
              handler.bind(undefined, input),
            )
          : handler(input);
        if (!isThenable(result)) return succeed(job, scheduler);
      } catch (thrown) {
        result = Promise.reject(thrown);
      }
      awaitResult(job, scheduler, result);
    },
  });
  return member.start();
}

export function consume(connection: Connection, options: ConsumeOptions, handler: Handler): Consumer {
  checkFields("the options of consume", options, CONSUME_RULES, ["topic", "group"]);
  callback(handler, "The handler");
  return startMember(connection, options, 1, deliveryOf, handler);
}

export function consumeBatches(
  connection: Connection,
  options: ConsumeBatchesOptions,
  handler: BatchHandler,
): Consumer {
  const rules = { ...CONSUME_RULES, batchSize: integer(1, LIMITS.pullMessages) };
  checkFields("the options of consumeBatches", options, rules, ["topic", "group"]);
  callback(handler, "The handler");
  return startMember(connection, options, options.batchSize ?? BATCH_SIZE, deliveriesOf, handler);
}
