/** Acknowledges leases together with the messages that they emit. */
import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import { type RefusedLeases, RefusedLeasesSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { partlyDone, requireShard } from "../../../cluster/routing/shard-lookup.js";
import { errorToProto } from "../../../common/model/encoding/error-proto.js";
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import { GantryError } from "../../../common/model/errors.js";
import { formatLease, type LeaseSpan, shardOfMemberHandle } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import { MESSAGE_LIMITS } from "../../../common/model/messages/message-rules.js";
import { RangeSet } from "../../../common/util/range-set.js";
import { ANY_TOPIC, type Principal } from "../access/access.js";
import { ownerOf } from "../access/ownership.js";
import { checkCount, invalidField } from "../checks.js";
import type { ApiContext } from "../context.js";
import type { Quotas } from "../producer/quotas.js";
import {
  checkSpread,
  checkStep,
  findTargets,
  refusalOf,
  type ScannedMessages,
  type Targets,
} from "../producer/topic-batches.js";
import { checkLeases, type LeaseList, listStale, type Settled } from "./lease-spans.js";

/** An answer lists this many different errors. Leases that were refused for any other reason get one general error. */
const ERRORS_LISTED = 100;

/** An AckAndSendRequest whose messages have been scanned. */
export interface AckAndSend extends LeaseList {
  readonly emissions: readonly ScannedMessages[];
}

/** A settlement that has taken its place in the order of its shards. */
export interface Begun {
  readonly answer: Promise<Settled>;
}

interface Prepared {
  /** The number and size of the messages to send. */
  readonly size: { messages: number; bytes: number };
  readonly begin: () => Begun | Promise<Begun>;
}

/** What one member acknowledges and emits. */
class Share {
  readonly leases: RangeSet = new RangeSet();
  /** By topic name. */
  readonly batches: Map<string, { topic: TopicDefinition; messages: IncomingMessage[]; sources: number[] }> = new Map();
  /** By lease number. */
  readonly refusals: Map<number, GantryError> = new Map();

  constructor(readonly member: string) {}

  get spans(): LeaseSpan[] {
    return this.leases.toRanges().map(({ start, end }) => ({ member: this.member, first: start, count: end - start }));
  }

  add(name: string, topic: TopicDefinition, message: IncomingMessage, lease: number): void {
    let batch = this.batches.get(name);
    if (!batch) this.batches.set(name, (batch = { topic, messages: [], sources: [] }));
    batch.messages.push(message);
    batch.sources.push(lease);
  }

  /** The lease's other messages may stay in `batches`: a shard stores only those whose lease it acknowledges. */
  refuse(lease: number, error: GantryError): void {
    if (!this.refusals.has(lease)) this.refusals.set(lease, error);
    this.leases.remove(lease, lease + 1);
  }
}

function checkSources({ messages, sources }: ScannedMessages, leaseCount: number): void {
  if (sources.length === 0 && leaseCount === 1) return;
  if (sources.length === messages.length && sources.every((source) => source < leaseCount)) return;
  const problem = `it does not name one of the request's ${leaseCount} leases for each message`;
  throw invalidField("emissions.sources", problem, "Give each message the place of its lease, counted from 0.");
}

function divide(
  spans: readonly LeaseSpan[],
  emissions: AckAndSend["emissions"],
  targets: Targets,
  nowMs: number,
): Share[] {
  const shares = new Map<string, Share>();
  // Both arrays are indexed by a lease's place in the request.
  const owners: Share[] = [];
  const numbers: number[] = [];
  for (const { member, first, count } of spans) {
    const share = shares.get(member) ?? new Share(member);
    shares.set(member, share);
    share.leases.add(first, first + count);
    for (let number = first; number < first + count; number++) {
      owners.push(share);
      numbers.push(number);
    }
  }
  for (const { topic: name, messages, sources } of emissions) {
    const topic = targets.get(name)!;
    for (let index = 0; index < messages.length; index++) {
      const source = sources[index] ?? 0;
      const refusal = refusalOf(messages[index]!, topic, nowMs);
      if (refusal) owners[source]!.refuse(numbers[source]!, refusal);
      else owners[source]!.add(name, topic as TopicDefinition, messages[index] as IncomingMessage, numbers[source]!);
    }
  }
  return [...shares.values()];
}

function listRefused(shares: readonly Share[]): RefusedLeases[] {
  const byReason = new Map<string, RefusedLeases>();
  let another: GantryError | undefined;
  for (const { member, refusals } of shares) {
    for (const [number, own] of refusals) {
      const isListed = byReason.size < ERRORS_LISTED || byReason.has(own.reason);
      const error = isListed
        ? own
        : (another ??= invalidField("emissions", "a message cannot be sent", "Acknowledge it alone to see why."));
      if (!byReason.has(error.reason))
        byReason.set(error.reason, create(RefusedLeasesSchema, { error: errorToProto(error) }));
      byReason.get(error.reason)!.leases.push(formatLease(member, number));
    }
  }
  return [...byReason.values()];
}

export class EmitApi {
  constructor(
    private readonly context: ApiContext,
    private readonly quotas: Quotas,
  ) {}

  /** The unary call. As for a send, the front first admits it under the quota and the memory budget. */
  async ackAndSend(principal: Principal, request: AckAndSend): Promise<Settled> {
    return (await this.prepare(principal, request, false).begin()).answer;
  }

  /** One settlement of a stream. Returns a promise only if it must wait for the quota, or for a topic to be created. */
  beginStreamed(principal: Principal, request: AckAndSend): Begun | Promise<Begun> {
    const { size, begin } = this.prepare(principal, request, true);
    const turn = this.quotas.pace(principal, { ...size, patienceMs: Infinity });
    return turn ? turn.then(begin) : begin();
  }

  /** Checks the request. Nothing takes effect until `begin` is called. */
  private prepare(principal: Principal, request: AckAndSend, isStreamed: boolean): Prepared {
    const { context } = this;
    const { emissions } = request;
    context.access.check(principal, "consume", ANY_TOPIC);
    const spans = checkLeases(request);
    const leaseCount = spans.reduce((sum, { count }) => sum + count, 0);
    checkCount("leases", leaseCount, LIMITS.batchMessages, "leases");
    const size = checkStep(context, "Sending with an acknowledgement", emissions, MESSAGE_LIMITS.emittedMessages);
    for (const emission of emissions) checkSources(emission, leaseCount);
    const start = (targets: Targets): Begun => {
      const shares = divide(spans, emissions, targets, context.clock.wallMs());
      if (!isStreamed && shares.length > 0 && shares.every(({ leases }) => leases.isEmpty))
        throw shares[0]!.refusals.values().next().value!;
      for (const { batches } of shares) checkSpread([...batches.values()]);
      return { answer: this.settle(shares, request.leases, ownerOf(context.access, principal)) };
    };
    const begin = (): Begun | Promise<Begun> => {
      const targets = findTargets(context, principal, emissions);
      return targets instanceof Promise ? targets.then(start) : start(targets);
    };
    return { size, begin };
  }

  /** Calls every shard before the first `await`, so that a stream's settlements reach the shards in order. */
  private async settle(shares: readonly Share[], handles: readonly string[], owner: string): Promise<Settled> {
    const answers = shares
      .filter(({ leases }) => !leases.isEmpty)
      .map(async ({ member, spans, batches }) =>
        requireShard(this.context.shards, shardOfMemberHandle(member)!).ackAndSend(spans, [...batches.values()], owner),
      );
    await Promise.allSettled(answers);
    const stale = await Promise.all(answers).catch((caught: unknown): never => {
      throw answers.length > 1 ? partlyDone(caught) : caught;
    });
    return { ...listStale(stale.flat(), handles), refused: listRefused(shares) };
  }
}
