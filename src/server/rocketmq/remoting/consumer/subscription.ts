/** One client's use of one topic in one group. In clustering mode that is a member of the topic's Gantry group. */
import { type Group, Mode, Order } from "../../../../../gen/gantry/v1/group_pb.js";
import type { Filter } from "../../../../../gen/gantry/v1/message_pb.js";
import { GantryError } from "../../../../common/model/errors.js";
import { compileFilter, sameFilter } from "../../../../engine/state/filter/compile-filter.js";
import type { Principal } from "../../../api/access/access.js";
import { checkQueue } from "../../../api/checks.js";
import type { GroupName } from "../../../api/consumer/offset-api.js";
import type { Poller } from "../../../api/consumer/poll-api.js";
import { EXPRESSION_CHARACTERS_MAX, toFilter, wantedGroup } from "../../groups.js";
import { delayOfLevel } from "../messages/properties.js";
import type { ClientList, Listed } from "./client-lists.js";
import type { ConsumerContext } from "./context.js";
import { GroupStart } from "./group-start.js";
import { PoppedMessages } from "./popped-messages.js";

/** RocketMQ's first retry waits for level 3, and each further one for the next level. */
const BACKOFF_MS: readonly bigint[] = Array.from({ length: 16 }, (_, retry) => BigInt(delayOfLevel(3 + retry)));

/** What a subscription needs of its client. */
export interface Subscriber {
  /** The id and the name of the member that operators see. */
  readonly memberId: string;
  readonly memberName: string;
}

/** What the client has done in one queue, on this connection. */
export interface QueuePosition {
  firstPull?: number;
  /** The last offset that it committed, or was told to start at. */
  committed?: number;
  /** Its offset is from a group or a topic that has been deleted. */
  isStale?: boolean;
  /**
   * A client that was told to start again goes on committing its old offset for a while. So commits in `(from, through]`
   * are ignored: `from` is where its pulls since then have got to, and `through` is the offset that it had before.
   */
  abandoned?: { from: number; readonly through: number };
  /** When a shard last confirmed its lock, by the monotonic clock. */
  lockedAtMs?: number | undefined;
}

export function checkedFilter(type: string | undefined, expression: string): Filter {
  if (expression.length > EXPRESSION_CHARACTERS_MAX) {
    const reason = `The filter expression is over the limit of ${EXPRESSION_CHARACTERS_MAX} characters.`;
    throw new GantryError("INVALID_FILTER", reason, { hint: "Shorten it." });
  }
  const filter = toFilter(type === "SQL92", expression);
  compileFilter(filter);
  return filter;
}

export class Subscription {
  readonly start: GroupStart = new GroupStart();
  readonly popped: PoppedMessages;
  /** Undefined until a heartbeat or a pull names it. */
  filter: Filter | undefined;
  /** The client's heartbeats name this topic. */
  isDeclared: boolean = false;
  /** It has asked for the group's offset, or committed one. */
  usesOffsets: boolean = false;
  /** Whether the client's pulls look like a push consumer's. Used until its first heartbeat says so. */
  seemsPush: boolean | undefined;
  isPopping: boolean = false;
  listing: { readonly list: ClientList; readonly member: Listed } | undefined;
  private expression: string | undefined;
  private expressionType: string | undefined;
  private readonly positions: Map<number, QueuePosition> = new Map();
  private checked: Promise<void> | undefined;
  private joining: Promise<Poller> | undefined;
  private poller: Poller | undefined;
  private isClosed: boolean = false;

  constructor(
    private readonly context: ConsumerContext,
    private readonly subscriber: Subscriber,
    readonly name: GroupName,
    /** As the client names it. */
    readonly clientTopic: string,
  ) {
    context.members.take();
    this.popped = new PoppedMessages(context.entries);
  }

  /** The client is a member of the group, and its filter has been found to be the group's. */
  get isJoined(): boolean {
    return this.poller !== undefined;
  }

  get holdsLock(): boolean {
    return [...this.positions.values()].some(({ lockedAtMs }) => lockedAtMs !== undefined);
  }

  position(queue: number): QueuePosition {
    let position = this.positions.get(queue);
    if (position || this.isClosed) return position ?? {};
    const topic = this.context.directory.topic(this.name.topic);
    if (topic) checkQueue("queueId", topic, queue);
    this.context.entries.take();
    this.positions.set(queue, (position = {}));
    return position;
  }

  setFilter(type: string | undefined, expression: string): void {
    if (expression === this.expression && type === this.expressionType) return;
    const before = this.filter;
    this.filter = checkedFilter(type, expression);
    [this.expression, this.expressionType] = [expression, type];
    if (before && sameFilter(before, this.filter)) return;
    this.checked = undefined;
    // A member that came without a filter has taken the group's, and stays if that is its own.
    if (before || !this.poller || !sameFilter(this.poller.settings().filter, this.filter)) this.leave("stopped");
  }

  groupExists(principal: Principal): boolean {
    return this.context.api.offsets.settings(principal, this.name) !== undefined;
  }

  /** Creates the group if it is new. A filter is compared once, so a running client follows an operator's change. */
  ensureGroup(principal: Principal): Promise<void> {
    if (this.checked) return this.checked;
    const checked = (this.checked = this.create(principal));
    checked.catch((): void => {
      if (this.checked === checked) this.checked = undefined;
    });
    return checked;
  }

  /** Joins the group. The poller gives every message to a client that pops, and only retries to any other. */
  join(principal: Principal): Promise<Poller> {
    if (this.joining) return this.joining;
    const drop = (caught: unknown): void => void (this.joining === joining && this.refused(GantryError.from(caught)));
    const joining: Promise<Poller> = this.ensureGroup(principal).then(async (): Promise<Poller> => {
      const { memberId: id, memberName: member } = this.subscriber;
      const group = wantedGroup(this.name.topic, this.name.group, undefined);
      const options = this.isPopping ? { group, member } : { group, member, byOffset: { id, refused: drop } };
      const poller = await this.context.api.polls.join(principal, { ...options, mustExist: true });
      if (this.joining === joining && !this.isClosed) this.poller = poller;
      else poller.leave("stopped");
      return poller;
    });
    joining.catch(drop);
    return (this.joining = joining);
  }

  /** The shard has refused this member, so its next call has to join again, and perhaps create the group. */
  refused({ code }: GantryError): void {
    if (code === "GROUP_NOT_FOUND" || code === "TOPIC_NOT_FOUND") this.forgetGroup();
    else this.leave("stopped");
  }

  /** The group does not exist, or no longer. */
  forgetGroup(): void {
    this.leave("stopped");
    if (this.checked) for (const position of this.positions.values()) position.isStale = true;
    this.checked = undefined;
  }

  setPopping(isPopping: boolean): void {
    if (isPopping === this.isPopping) return;
    this.isPopping = isPopping;
    this.leave("stopped");
    if (isPopping) this.unlist();
  }

  /** Leaves the group, which ends the member's leases. The next pull or pop joins again. */
  leave(reason: "lost" | "stopped"): void {
    this.poller?.leave(reason);
    this.poller = this.joining = undefined;
    this.popped.clear();
  }

  list(member: Listed): void {
    if (this.isClosed || this.isPopping || this.listing?.member.clientId === member.clientId) return;
    this.unlist();
    this.listing = { member, list: this.context.lists.add(this.name, member) };
  }

  unlist(): void {
    this.listing?.list.local.delete(this.listing.member);
    void this.listing?.list.refresh();
    this.listing = undefined;
  }

  /** Retries are committed late, so only a popping client is suspected of having crashed on what it held. */
  close(isLost: boolean): void {
    if (this.isClosed) return;
    this.isClosed = true;
    this.leave(isLost && this.isPopping ? "lost" : "stopped");
    this.unlist();
    this.context.members.add(-1);
    this.context.entries.add(-this.positions.size);
    this.positions.clear();
  }

  private async create(principal: Principal): Promise<void> {
    const { context, name } = this;
    const known = context.directory.topic(name.topic) && this.groupExists(principal);
    const wanted: Group = {
      ...wantedGroup(name.topic, name.group, this.filter),
      mode: Mode.SHARED,
      order: Order.NONE,
      backoffMs: [...BACKOFF_MS],
      start: known ? undefined : await this.start.position(context, principal, name.topic),
    };
    await context.api.offsets.ensureGroup(principal, wanted);
  }
}
