/**
 * One client's view of its group's retry topic. Nothing is stored there: its messages are leases of the failures that
 * are due in all of the client's topics, under offsets that are made up for this connection. A commit acknowledges the
 * leases below it, except those that were sent back. An offset that this table does not know settles nothing.
 */
import { create } from "@bufbuild/protobuf";
import { AckRequestSchema, ReleaseRequestSchema } from "../../../../../gen/gantry/v1/consumer_pb.js";
import type { ReceivedMessage } from "../../../../../gen/gantry/v1/message_pb.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { within } from "../../../../common/util/clock.js";
import type { Principal } from "../../../api/access/access.js";
import type { ConsumerContext } from "./context.js";
import type { Subscription } from "./subscription.js";

/** A commit comes with the next pull, so a client that holds leases is made to pull this often. */
const COMMIT_WAIT_MS = 500;
/** Numbering starts at the time, so that no commit from an earlier start falls among the new offsets. */
const OFFSETS_PER_MS = 64;
/** A client does not say when it gives the retry queue up. While it has it, it pulls or commits every 5 s. */
const GIVEN_UP_MS = 15_000;

export interface Retry {
  readonly offset: number;
  readonly subscription: Subscription;
  readonly place: string;
  readonly lease: string;
  readonly attempt: number;
  /** The client has reported a failure, so a commit must not acknowledge it. */
  hasFailed: boolean;
}

export interface RetryBatch {
  readonly subscription: Subscription;
  readonly messages: readonly ReceivedMessage[];
}

function placeOf({ name }: Subscription, queue: number, offset: number | bigint): string {
  return `${name.topic}/${queue}/${offset}`;
}

export class RetryQueue {
  /** The offset that the next message takes. */
  next: number = 0;
  /** In rising order. */
  private readonly byOffset: Map<number, Retry> = new Map();
  private readonly byPlace: Map<string, Retry> = new Map();
  private endPull: (() => void) | undefined;
  private lastUse: { readonly principal: Principal; readonly atMs: number } | undefined;
  private isClosed: boolean = false;

  constructor(
    private readonly context: ConsumerContext,
    private readonly subscriptions: ReadonlyMap<string, Subscription>,
  ) {}

  /** The client starts afresh, and has dropped what it held. Returns its first offset. */
  restart(principal: Principal): number {
    this.rewind(principal, 0);
    return (this.next = Math.max(this.next + 1, Math.floor(this.context.clock.wallMs()) * OFFSETS_PER_MS));
  }

  /** One topic's messages, which have the offsets from `offset` on. Undefined if none came in time. */
  async pull(
    principal: Principal,
    offset: number,
    maxMessages: number,
    waitMs: number,
  ): Promise<RetryBatch | undefined> {
    this.context.entries.check();
    this.noteUse(principal);
    this.rewind(principal, offset);
    this.next = offset;
    const limitMs = this.byOffset.size > 0 ? Math.min(waitMs, COMMIT_WAIT_MS) : waitMs;
    const abandons: (() => void)[] = [];
    let batch: RetryBatch | undefined;
    let isOver = false;
    let done!: () => void;
    const ended = new Promise<void>((resolve) => (done = resolve));
    const end = (this.endPull = (): void => {
      isOver = true;
      for (const abandon of abandons.splice(0)) abandon();
      done();
    });
    const poll = async (subscription: Subscription): Promise<void> => {
      const poller = await subscription.join(principal);
      if (isOver) return;
      const request = { maxMessages, leaseMs: LIMITS.leaseMs, waitMs: limitMs };
      const messages = await poller.poll(principal, { ...request, onAbandon: (abandon) => abandons.push(abandon) });
      if (isOver || this.isClosed) return poller.release(messages.map(({ lease }) => lease));
      if (messages.length === 0) return;
      this.add((batch = { subscription, messages }));
      end();
    };
    for (const subscription of this.subscriptions.values()) {
      const hasGroup = subscription.isJoined || (subscription.isDeclared && this.hasGroup(subscription));
      // A topic that cannot be consumed must not hold up the others. Its own pulls report why.
      if (hasGroup && !subscription.isPopping) poll(subscription).catch(() => undefined);
    }
    await within(this.context.clock, limitMs, ended);
    end();
    return batch;
  }

  commit(principal: Principal, offset: number): Promise<void> {
    this.noteUse(principal);
    const done: Retry[] = [];
    for (const retry of offset <= this.next ? this.byOffset.values() : []) {
      if (retry.offset >= offset) break;
      done.push(retry);
    }
    void this.settle(
      principal,
      "release",
      done.filter(({ hasFailed }) => hasFailed),
    );
    return this.settle(
      principal,
      "ack",
      done.filter(({ hasFailed }) => !hasFailed),
    );
  }

  find(subscription: Subscription, queue: number, offset: number): Retry | undefined {
    return this.byPlace.get(placeOf(subscription, queue, offset));
  }

  forget(retry: Retry): void {
    if (this.byOffset.get(retry.offset) !== retry) return;
    this.byOffset.delete(retry.offset);
    if (this.byPlace.get(retry.place) === retry) this.byPlace.delete(retry.place);
    this.context.entries.add(-1);
  }

  /** After a rebalance the client has dropped what it held, and the queue's next owner must get it. */
  releaseIfGivenUp(nowMs: number): void {
    if (this.lastUse && nowMs - this.lastUse.atMs >= GIVEN_UP_MS) this.rewind(this.lastUse.principal, 0);
  }

  /** The leases end when their subscriptions leave. */
  close(): void {
    this.isClosed = true;
    this.endPull?.();
    for (const retry of this.byOffset.values()) this.forget(retry);
  }

  private noteUse(principal: Principal): void {
    this.lastUse = { principal, atMs: this.context.clock.monotonicMs() };
  }

  private hasGroup({ name }: Subscription): boolean {
    const { directory } = this.context;
    const topic = directory.topic(name.topic);
    return topic !== undefined && directory.group(topic.id, name.group) !== undefined;
  }

  private add({ subscription, messages }: RetryBatch): void {
    for (const { queue, offset, lease, attempt } of messages) {
      const place = placeOf(subscription, queue, offset);
      const retry = { offset: this.next++, subscription, place, lease, attempt, hasFailed: false };
      this.byOffset.set(retry.offset, retry);
      this.byPlace.set(place, retry);
    }
    this.context.entries.add(messages.length);
  }

  /** The client has not got the messages from this offset on. */
  private rewind(principal: Principal, offset: number): void {
    this.endPull?.();
    if (offset >= this.next) return;
    void this.settle(
      principal,
      "release",
      [...this.byOffset.values()].filter((retry) => retry.offset >= offset),
    );
  }

  /** It never fails. A lease that may not have been settled ends with its membership, and the message comes again. */
  private async settle(principal: Principal, how: "ack" | "release", retries: readonly Retry[]): Promise<void> {
    if (retries.length === 0) return;
    const { consumer } = this.context.api;
    const leases = retries.map(({ lease }) => lease);
    for (const retry of retries) this.forget(retry);
    try {
      if (how === "ack") await consumer.ack(principal, create(AckRequestSchema, { leases }));
      else await consumer.release(principal, create(ReleaseRequestSchema, { leases }));
    } catch {
      for (const { subscription } of retries) subscription.leave("stopped");
    }
  }
}
