/** A member of a group that asks for each batch, where a Pull stream is sent as much as its budget allows. */
import { PullResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import type { ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import type { Clock, Timer } from "../../common/util/clock.js";
import { GantryError } from "../../common/model/errors.js";
import { type LeaseSpan, parseLease } from "../../common/model/ids.js";
import { LIMITS } from "../../common/model/limits.js";
import type {
  CreditAccount,
  CreditHolder,
  CreditReport,
  GroupRef,
  JoinOptions,
  Membership,
  Settlement,
} from "../../common/model/shard-api.js";
import { encodeDelivery } from "../../common/model/encoding/pull-responses.js";
import { joinParts } from "../../common/model/encoding/wire.js";
import { decode } from "../../common/rpc/codec.js";
import { CreditSink } from "./credit-sink.js";
import { routeSettlement } from "./route-settlement.js";
import { requireShard, type ShardLookup, shardsOf } from "./shard-lookup.js";

/** A batch ends with the message that takes it past this. */
const BATCH_BYTES = 2 * 1024 * 1024;
const REJOIN_MS = 100;
/** A poll whose wait is over gives a shard this long to get a permit from a limited group's limiter. */
const PERMIT_WAIT_MS = 50;
const WAITING_POLLS_MAX = 1024;

export interface PollRequest {
  readonly maxMessages: number;
  /** How long the leases last. */
  readonly leaseMs: number;
  /** How long to wait for a first message. */
  readonly waitMs: number;
  /** Takes the function to call if the caller goes. */
  onAbandon(abandon: () => void): void;
}

interface Poll {
  readonly request: PollRequest;
  readonly timer: Timer;
  /** The shard that has been lent credit for it. */
  shardMembership: ShardMembership | undefined;
  state: "waiting" | "overdue" | "over";
  resolve(messages: ReceivedMessage[]): void;
  reject(error: GantryError): void;
}

/** The membership of one shard. It holds credit only while it fills a poll. */
interface ShardMembership {
  joined?: { membership: Membership; holder: CreditHolder };
  held: number;
  /** It has said that it has more, while it was filling a poll. */
  offered?: boolean;
  filling?: { poll: Poll; credit: number; leased: number; messages: ReceivedMessage[] } | undefined;
}

/** One batch has consecutive leases. */
function spansOf(leases: readonly string[]): LeaseSpan[] {
  const { member, number } = parseLease(leases[0]!)!;
  return [{ member, first: number, count: leases.length }];
}

/**
 * Leases a message only to a poll that is waiting for it, so none sits in a buffer while another member is idle. Each
 * shard is joined by itself: one that fails over loses its own leases, and the others carry on.
 */
export class PolledMember {
  private readonly shardMemberships: Map<number, ShardMembership> = new Map();
  /** Those that have said that they have a message, in the order in which they said it. */
  private readonly offering: Set<ShardMembership> = new Set();
  private readonly polls: Set<Poll> = new Set();
  private rejoin: Timer | undefined;
  private left: GantryError | undefined;
  private onRefused: ((error: GantryError) => void) | undefined;

  constructor(
    private readonly deps: { shards: ShardLookup; clock: Clock; group(): GroupRef },
    private readonly options: JoinOptions,
  ) {}

  /** It holds no lease, and no poll waits. */
  get isIdle(): boolean {
    return this.polls.size === 0 && this.held === 0;
  }

  private get held(): number {
    let held = 0;
    for (const shardMembership of this.shardMemberships.values()) held += shardMembership.held;
    return held;
  }

  /** One batch, which is empty if the wait ran out. */
  poll(request: PollRequest): Promise<ReceivedMessage[]> {
    return new Promise((resolve: Poll["resolve"], reject: Poll["reject"]): void => {
      if (this.left) throw this.left;
      if (this.polls.size >= WAITING_POLLS_MAX) {
        const reason = `This member has ${WAITING_POLLS_MAX} polls waiting, which is the limit.`;
        throw new GantryError("BROKER_BUSY", reason, { hint: "Wait for one of them.", retryable: true });
      }
      if (this.held >= LIMITS.pullMessages) {
        const reason = `This member holds ${LIMITS.pullMessages} unsettled messages, which is the limit.`;
        throw new GantryError("BROKER_BUSY", reason, { hint: "Acknowledge some of them.", retryable: true });
      }
      this.joinAll();
      const timer = this.deps.clock.after(request.waitMs, (): void => {
        poll.state = "overdue";
        if (poll.shardMembership) this.recallAfter(PERMIT_WAIT_MS, poll);
        else this.finish(poll, []);
      });
      const poll: Poll = { request, timer, shardMembership: undefined, state: "waiting", resolve, reject };
      this.polls.add(poll);
      request.onAbandon((): void => {
        this.finish(poll, []);
        this.recallAfter(PERMIT_WAIT_MS, poll);
      });
      this.match();
    });
  }

  /** Joins every shard now, and again after a change of leader even if no poll waits. */
  stayJoined(onRefused: (error: GantryError) => void): void {
    this.onRefused = onRefused;
    this.joinAll();
  }

  /** Hands a batch back at no cost in attempts. */
  release(leases: readonly string[]): void {
    if (leases.length > 0) void this.settle(leases, { kind: "release", leavingMembers: [] });
  }

  /** Ends its leases and its polls. "lost" marks the messages that it held as suspect. */
  leave(reason: "lost" | "stopped"): void {
    if (this.left) return;
    this.left = new GantryError("UNAVAILABLE", "The member has left its group.", { retryable: true });
    this.rejoin?.cancel();
    for (const poll of this.polls) this.finish(poll, []);
    for (const { joined } of this.shardMemberships.values()) joined?.membership.leave(reason);
    this.shardMemberships.clear();
    this.offering.clear();
  }

  private joinAll(): void {
    const ref = this.deps.group();
    for (const id of shardsOf(ref.topic)) {
      if (this.shardMemberships.has(id)) continue;
      const shardMembership: ShardMembership = { held: 0 };
      this.shardMemberships.set(id, shardMembership);
      this.join(ref, id, shardMembership).catch((caught: unknown): void =>
        this.leaveShard(id, shardMembership, GantryError.from(caught)),
      );
    }
  }

  private async join(ref: GroupRef, id: number, shardMembership: ShardMembership): Promise<void> {
    const account: CreditAccount = {
      report: (report: CreditReport): void => {
        if (this.shardMemberships.get(id) === shardMembership) this.report(shardMembership, report);
      },
      changed: (): void => undefined,
      end: (error: GantryError): void => this.leaveShard(id, shardMembership, error),
    };
    const sink = new CreditSink(account, this.deps.clock, encodeDelivery);
    const membership = await requireShard(this.deps.shards, id).join(ref, this.options, sink);
    if (this.shardMemberships.get(id) !== shardMembership) return membership.leave("stopped");
    sink.wake = (): void => membership.wake();
    shardMembership.joined = { membership, holder: membership.remoteCredit ?? sink };
    // With no credit, the shard says when it has a message.
    shardMembership.joined.holder.grant({ messages: 0, bytes: 0 });
  }

  private leaveShard(id: number, shardMembership: ShardMembership, error: GantryError): void {
    if (this.shardMemberships.get(id) !== shardMembership) return;
    this.shardMemberships.delete(id);
    this.offering.delete(shardMembership);
    shardMembership.joined?.membership.leave("stopped");
    if (!error.retryable) return this.failPolls(error);
    if (shardMembership.filling) this.putBack(shardMembership.filling.poll);
    this.match();
    this.rejoin ??= this.deps.clock.after(REJOIN_MS, (): void => {
      this.rejoin = undefined;
      try {
        if (this.polls.size > 0 || this.onRefused) this.joinAll();
      } catch (caught) {
        this.failPolls(GantryError.from(caught));
      }
    });
  }

  private failPolls(error: GantryError): void {
    for (const poll of this.polls) this.finish(poll, error);
    this.onRefused?.(error);
  }

  private match(): void {
    for (const poll of this.polls) {
      if (poll.shardMembership) continue;
      const [shardMembership] = this.offering;
      if (!shardMembership) return;
      this.offering.delete(shardMembership);
      const messages = poll.request.maxMessages;
      poll.shardMembership = shardMembership;
      shardMembership.filling = { poll, credit: messages, leased: 0, messages: [] };
      // The shard makes one pass with the credit, and gives the rest back.
      shardMembership.joined!.holder.grant({ messages, bytes: BATCH_BYTES });
      shardMembership.joined!.holder.recall();
    }
  }

  private report(
    shardMembership: ShardMembership,
    { response, leased, surrendered, refunded, starved }: CreditReport,
  ): void {
    shardMembership.held += leased.messages - refunded.messages;
    const { filling } = shardMembership;
    shardMembership.offered ||= starved;
    if (filling) {
      filling.credit -= surrendered.messages;
      // A limited group's shard would keep the rest of the credit for its next permit, while these messages wait.
      if (filling.leased === 0 && leased.messages > 0 && filling.credit > 0) this.recallAfter(0, filling.poll);
      filling.leased += leased.messages;
      if (response.length > 0) filling.messages.push(...decode(PullResponseSchema, joinParts(response)).messages);
      if (filling.credit > 0 || filling.messages.length < filling.leased) return;
      shardMembership.filling = undefined;
      if (filling.messages.length > 0) void this.deliver(filling.poll, filling.messages);
      else this.putBack(filling.poll);
    }
    if (shardMembership.offered) this.offering.add(shardMembership);
    shardMembership.offered = false;
    this.match();
  }

  private recallAfter(delayMs: number, poll: Poll): void {
    const { shardMembership } = poll;
    if (shardMembership?.filling?.poll !== poll) return;
    this.deps.clock.after(delayMs, (): void => {
      if (shardMembership.filling?.poll === poll && !this.left) shardMembership.joined!.holder.recall();
    });
  }

  private putBack(poll: Poll): void {
    poll.shardMembership = undefined;
    if (poll.state === "overdue") this.finish(poll, []);
  }

  private async deliver(poll: Poll, messages: ReceivedMessage[]): Promise<void> {
    // The shard is still in the middle of the step that sent them.
    await Promise.resolve();
    const leases = messages.map(({ lease }: ReceivedMessage): string => lease);
    const extended = await this.settle(leases, { kind: "extend", durationMs: poll.request.leaseMs });
    if (extended && poll.state !== "over") return this.finish(poll, messages);
    this.release(leases);
    this.putBack(poll);
    this.match();
  }

  /** False if the shard could not be asked, and so has ended the membership. */
  private settle(leases: readonly string[], settlement: Settlement): Promise<boolean> {
    return routeSettlement(this.deps.shards, spansOf(leases), settlement, this.options.owner).then(
      (): boolean => true,
      (): boolean => false,
    );
  }

  private finish(poll: Poll, result: ReceivedMessage[] | GantryError): void {
    if (!this.polls.delete(poll)) return;
    poll.state = "over";
    poll.timer.cancel();
    if (result instanceof GantryError) poll.reject(result);
    else poll.resolve(result);
  }
}
