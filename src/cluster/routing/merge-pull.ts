/** One Pull over several shards: a member on each, under one budget. A shard that loses its leader is joined again. */
import { equals, type MessageInitShape } from "@bufbuild/protobuf";
import { PullResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { type Group, GroupSchema, Mode } from "../../../gen/gantry/v1/group_pb.js";
import { Edge } from "../../../gen/gantry/v1/message_pb.js";
import type { Clock, Timer } from "../../common/util/clock.js";
import { RangeSet } from "../../common/util/range-set.js";
import { errorToProto } from "../../common/model/encoding/error-proto.js";
import { GantryError } from "../../common/model/errors.js";
import type { CreditAccount, CreditReport, GroupRef, JoinOptions, Membership } from "../../common/model/shard-api.js";
import { deliveryEncoder } from "../../common/model/encoding/pull-responses.js";
import { encode } from "../../common/rpc/codec.js";
import { CreditSink } from "./credit-sink.js";
import type { ResponseStream } from "./response-stream.js";
import { PullBudget, type RemoteShares, type Share } from "./pull-budget.js";
import { requireShard, type ShardLookup } from "./shard-lookup.js";

const REJOIN_MS = { min: 20, max: 500 };
/** A pull that has had no shard for this long ends, so that its client can try another broker. */
const ALL_AWAY_MS = 10_000;

export interface PullPlan {
  readonly ref: GroupRef;
  readonly shards: readonly number[];
  /** With `reportsEnded`, the pull outlives a shard's leader. */
  readonly member: JoinOptions;
  readonly maxMessages: number;
  readonly maxBytes: number;
  readonly remoteShares: RemoteShares;
  /** Set if the pull is one topic of many, which share this budget and a stream that outlives the pull. */
  readonly sharedBudget?: PullBudget | undefined;
  /** The definitions as they are now. Throws if the group has been deleted. */
  currentRef(): GroupRef;
}

/**
 * A shard fixes a start at the latest message only when it learns of the group, or of the broadcast member. A pull that
 * began without that shard could then miss what was sent after its first response.
 */
function mayStartWithoutShard({ member, ref }: PullPlan): boolean {
  const { mode, start } = ref.group.settings!;
  const startsAtLatest = start?.place.case === "edge" && start.place.value === Edge.LATEST;
  return member.reportsEnded === true && mode !== Mode.BROADCAST && !startsAtLatest;
}

/** The pull's member on one shard, under one leader. */
interface Part {
  readonly membership: Membership;
  readonly share: Share;
  /** The numbers of its leases, which a leader that has crashed cannot withdraw. */
  readonly leases: RangeSet;
  nextLease: number;
  isDrained: boolean;
}

export class MergedPull {
  private readonly budget: PullBudget;
  /** By shard. A shard that is away has none. */
  private readonly parts: Map<number, Part> = new Map();
  private readonly rejoins: Map<number, Timer> = new Map();
  private group: Group;
  private isStarted: boolean = false;
  private lastLossAtMs: number = 0;

  constructor(
    private readonly lookup: ShardLookup,
    private readonly plan: PullPlan,
    private readonly responses: ResponseStream,
    private readonly clock: Clock,
  ) {
    const max = { messages: plan.maxMessages, bytes: plan.maxBytes };
    this.budget = plan.sharedBudget ?? new PullBudget(max, responses, plan.remoteShares);
    this.group = plan.ref.group.settings!;
    // Renewed leases would keep a vanished client's messages from the others for far longer than the group's timeout.
    responses.keepWhile?.(
      (silentMs) =>
        this.shares().some(({ leasedMessages }) => leasedMessages > 0) &&
        !(plan.member.renewsLeases && silentMs >= this.group.ackTimeoutMs!),
    );
    responses.onClose((cause: "ended" | "lost"): void => {
      for (const timer of this.rejoins.values()) timer.cancel();
      for (const [shard, part] of [...this.parts]) {
        this.leave(shard, cause === "lost" ? "lost" : "stopped");
        if (plan.sharedBudget) this.withdraw(part);
      }
      plan.sharedBudget?.start([]);
    });
  }

  /** Joins the shards and starts the stream. If this throws, ending the stream leaves the shards that were joined. */
  async start(): Promise<void> {
    const joinedAtMs = BigInt(Math.floor(this.clock.wallMs()));
    const { shards, ref } = this.plan;
    const away = new Map<number, GantryError>();
    await Promise.all(shards.map((id) => this.join(id, ref).catch((caught) => away.set(id, GantryError.from(caught)))));
    const errors = [...away.values()];
    const mayGoOn = this.parts.size > 0 && mayStartWithoutShard(this.plan);
    const failure = errors.find(({ retryable }) => !retryable) ?? (mayGoOn ? undefined : errors[0]);
    if (failure) throw failure;
    if (this.responses.closed) return;
    this.write({ group: this.group, members: this.handles(), joinedAtMs });
    for (const error of errors) this.writeShardError(error);
    this.isStarted = true;
    this.budget.start(this.shares());
    for (const shard of away.keys()) this.rejoinAfter(REJOIN_MS.min, shard);
  }

  private async join(shard: number, ref: GroupRef): Promise<void> {
    const { plan, responses } = this;
    let part: Part | undefined = undefined;
    let failure: GantryError | undefined;
    const isCurrent = (): boolean => part !== undefined && this.parts.get(shard) === part;
    const account: CreditAccount = {
      report: (report: CreditReport): void => void (isCurrent() && this.report(part!, report)),
      changed: (latest: Group): void => this.changed(latest),
      end: (error: GantryError): void => void (isCurrent() ? this.lose(shard, error) : (failure = error)),
      drained: (): void => {
        if (!isCurrent()) return;
        part!.isDrained = true;
        this.endIfDrained();
      },
    };
    const sink = new CreditSink(account, this.clock, deliveryEncoder(plan.member), (): boolean => responses.hasRoom());
    const membership = await requireShard(this.lookup, shard).join(ref, plan.member, sink);
    if (failure) throw failure;
    if (responses.closed) return membership.leave("stopped");
    sink.wake = (): void => membership.wake();
    const share = this.budget.addShare(responses);
    share.holder = membership.remoteCredit ?? sink;
    share.isRemote = membership.remoteCredit !== undefined;
    if (share.isRemote) plan.remoteShares.count++;
    this.parts.set(shard, (part = { membership, share, leases: new RangeSet(), nextLease: 1, isDrained: false }));
    if (!this.isStarted) return;
    this.write({ members: this.handles() });
    this.budget.start([share]);
  }

  private leave(shard: number, reason: "lost" | "stopped"): void {
    const { membership, share } = this.parts.get(shard)!;
    this.parts.delete(shard);
    if (share.isRemote) this.plan.remoteShares.count--;
    membership.leave(reason);
  }

  private report(part: Part, report: CreditReport): void {
    const { leased, ended } = report;
    if (this.plan.member.reportsEnded) {
      if (leased.messages > 0) part.leases.add(part.nextLease, (part.nextLease += leased.messages));
      part.leases.removePairs(ended);
    }
    this.budget.report(part.share, report);
  }

  /** Every shard reports the same change. */
  private changed(latest: Group): void {
    if (equals(GroupSchema, latest, this.group)) return;
    this.group = latest;
    if (this.isStarted) this.write({ group: latest });
  }

  private lose(shard: number, error: GantryError): void {
    const { member: options } = this.plan;
    const part = this.parts.get(shard)!;
    // A leader of release 0.1.0 does not say which leases have ended.
    const knowsLeases = options.reportsEnded && part.leases.size === part.share.leasedMessages;
    if (!this.isStarted || !error.retryable || !knowsLeases) return this.responses.end(error);
    this.leave(shard, "stopped");
    this.withdraw(part);
    this.writeShardError(error);
    this.budget.start([]);
    this.lastLossAtMs = this.clock.monotonicMs();
    this.rejoinAfter(REJOIN_MS.min, shard);
    this.endIfDrained();
  }

  /** Takes back the credit and the leases of a part that has been left. */
  private withdraw({ membership: { handle: member }, share, leases }: Part): void {
    this.budget.removeShare(share);
    const withdrawn = leases.toRanges().map(({ start, end }) => ({ member, first: start, count: end - start }));
    const responses = deliveryEncoder(this.plan.member)({ member, withdrawn, slices: [] });
    for (const response of responses) this.responses.write(response);
  }

  private writeShardError(error: GantryError): void {
    this.write({ shardError: errorToProto(error), members: this.plan.sharedBudget ? this.handles() : [] });
  }

  private shares(): Share[] {
    return [...this.parts.values()].map(({ share }) => share);
  }

  private rejoinAfter(pauseMs: number, shard: number): void {
    const rejoin = async (): Promise<void> => {
      try {
        const ref = this.plan.currentRef();
        this.changed(ref.group.settings!);
        await this.join(shard, ref);
      } catch (caught) {
        const error = GantryError.from(caught);
        const isCutOff = this.parts.size === 0 && this.clock.monotonicMs() - this.lastLossAtMs >= ALL_AWAY_MS;
        if (!error.retryable || isCutOff) this.responses.end(error);
        else this.rejoinAfter(Math.min(2 * pauseMs, REJOIN_MS.max), shard);
      }
    };
    if (!this.responses.closed)
      this.rejoins.set(
        shard,
        this.clock.after(pauseMs, () => void rejoin()),
      );
  }

  /** A shard that is away holds no lease, so it is not waited for. */
  private endIfDrained(): void {
    if (this.parts.size > 0 && [...this.parts.values()].every(({ isDrained }) => isDrained)) this.responses.end();
  }

  private handles(): string[] {
    return this.plan.shards.flatMap((shard) => this.parts.get(shard)?.membership.handle ?? []);
  }

  private write(response: MessageInitShape<typeof PullResponseSchema>): void {
    this.responses.write(encode(PullResponseSchema, response));
  }
}
