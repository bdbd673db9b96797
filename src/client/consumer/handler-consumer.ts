import { LIMITS } from "../../common/model/limits.js";
import { callback, checkFields, integer } from "../../common/model/check.js";
import type { Connection } from "../connection/connection.js";
import type { Dispatcher } from "./dispatcher.js";
import { asError } from "../connection/failures.js";
import { CONSUME_RULES, GroupMember } from "./group-member.js";
import { failureOf, RetryLaterError } from "./handler-errors.js";
import { DeliveredMessage, type Lease } from "./lease.js";
import { activeTracing } from "../tracing.js";
import type { BatchHandler, ConsumeBatchesOptions, ConsumeOptions, Consumer, Delivery, Handler } from "../types.js";
import type { Job } from "./work-queue.js";

const BATCH_SIZE = 100;

function deliveryOf(job: Job): Delivery {
  return new DeliveredMessage(job.leases[0]!);
}

function deliveriesOf(job: Job): Delivery[] {
  return job.leases.map((lease: Lease): Delivery => new DeliveredMessage(lease));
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
  const succeed = (job: Job, dispatcher: Dispatcher): void => {
    const nowMs = dispatcher.expire(job);
    for (const lease of job.leases) if (lease.state === "running") dispatcher.book.ack(lease);
    dispatcher.finish(job, nowMs);
  };
  const fail = (job: Job, dispatcher: Dispatcher, thrown: unknown): void => {
    const [first] = job.leases;
    const wasAborted = first!.lost !== undefined && (thrown === first!.lost || asError(thrown).name === "AbortError");
    dispatcher.book.nack(job.leases, failureOf(thrown));
    if (!wasAborted && !(thrown instanceof RetryLaterError))
      member.report(asError(thrown), new DeliveredMessage(first!));
    dispatcher.finish(job);
  };
  const member: GroupMember = new GroupMember(connection, options, {
    concurrency: options.concurrency ?? 1,
    batchSize,
    wantsWork: (): boolean => true,
    start(job: Job, dispatcher: Dispatcher): void {
      let result: unknown;
      try {
        const input = prepare(job);
        const tracing = activeTracing();
        result = tracing
          ? tracing.process(
              job.leases[0]!.member.settler.source,
              [input].flat() as Delivery[],
              handler.bind(undefined, input),
            )
          : handler(input);
        if (!isThenable(result)) return succeed(job, dispatcher);
      } catch (thrown) {
        result = Promise.reject(thrown);
      }
      Promise.resolve(result).then(
        (): void => succeed(job, dispatcher),
        (thrown: unknown): void => fail(job, dispatcher, thrown),
      );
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
