import { PullRequestSchema, PullResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { type Group, Order } from "../../../gen/gantry/v1/group_pb.js";
import { type GantryError, invariant } from "../../common/model/errors.js";
import { parseLease } from "../../common/model/ids.js";
import { Numbered } from "../../common/util/numbered.js";
import type { Channel } from "../../common/rpc/client/channel.js";
import { decode } from "../../common/rpc/codec.js";
import type { LeaseBook } from "./lease-book.js";
import { Lease, leaseLost, type Range, type ShardMember } from "./lease.js";
import { readDeliveryHead, splitResponse } from "../messages/message-decoder.js";
import { Settler, type SettlerListener } from "./settler.js";
import type { Subscription } from "../connection/shard-streams.js";

const COLON = 0x3a;
const ZERO = 0x30;

export interface PullListener extends SettlerListener {
  readonly topic: string;
  readonly book: LeaseBook;
  /** The most messages that one stream may have unsettled. */
  readonly prefetch: number;
  /** `atMs` is the broker's time in the stream's first response, and otherwise 0. */
  joined(pull: Pull, group: Group, atMs: number): void;
  received(): void;
  ended(pull: Pull): void;
}

/** One Pull stream: turns its responses into leases. */
export class Pull implements Subscription {
  readonly request: Buffer;
  readonly settler: Settler;
  private readonly listener: PullListener;
  private readonly members: Map<string, ShardMember> = new Map();
  private order: Order = Order.KEY;
  private lastMember: ShardMember | undefined;

  constructor(channel: Channel, request: Buffer, listener: PullListener) {
    this.request = request;
    this.listener = listener;
    const { topic, group } = decode(PullRequestSchema, request);
    this.settler = new Settler(channel, listener, listener.prefetch, { topic, group, address: channel.address });
  }

  message(bytes: Buffer): void {
    const { bounds, rest } = splitResponse(bytes);
    if (rest.length > 0) {
      const { withdrawn, group, members, joinedAtMs } = decode(PullResponseSchema, rest);
      for (const handle of members) this.memberOf(handle);
      if (group) this.order = group.order;
      if (group) this.listener.joined(this, group, Number(joinedAtMs));
      for (const range of withdrawn) this.withdraw(range);
    }
    if (bounds.length === 0) return;
    const nowMs = performance.now();
    for (let index = 0; index < bounds.length; index += 2) this.admit(bytes, bounds[index]!, bounds[index + 1]!, nowMs);
    this.listener.received();
  }

  end(error: GantryError): void {
    const lost = leaseLost(error.code === "CANCELLED" ? "the consumer closed" : "the stream from the broker ended");
    this.settler.close();
    for (const member of this.members.values()) this.listener.book.forget(member, lost);
    this.listener.ended(this);
  }

  /** Says that this member is leaving, so that it gets nothing new and is not taken to have crashed. */
  leave(): Promise<void> {
    return this.settler.leave([...this.members.keys()]);
  }

  private admit(bytes: Buffer, start: number, end: number, nowMs: number): void {
    const { queue, offset, attempt, orderKey, leaseStart, leaseEnd } = readDeliveryHead(
      bytes,
      start,
      end,
      this.order === Order.KEY,
    );
    let colon = leaseEnd - 1;
    let number = 0;
    for (let scale = 1; colon > leaseStart && bytes[colon] !== COLON; colon--, scale *= 10) {
      number += (bytes[colon]! - ZERO) * scale;
    }
    invariant(colon > leaseStart, "a delivery has no lease");
    const arrival = { number, key: this.order === Order.QUEUE ? queue : orderKey, offset, attempt, bytes, start, end };
    this.listener.book.admit(new Lease(this.memberAt(bytes, leaseStart, colon), arrival, nowMs));
  }

  /** Nearly always the member of the message before, which spares making a string. */
  private memberAt(bytes: Buffer, start: number, end: number): ShardMember {
    const handle = this.lastMember?.handle;
    let same = handle?.length === end - start;
    for (let at = start; same && at < end; at++) same = bytes[at] === handle!.charCodeAt(at - start);
    if (!same) this.lastMember = this.memberOf(bytes.toString("latin1", start, end));
    return this.lastMember!;
  }

  private memberOf(handle: string): ShardMember {
    let member = this.members.get(handle);
    if (!member) {
      member = { handle, topic: this.listener.topic, settler: this.settler, leases: new Numbered(), fences: new Map() };
      this.members.set(handle, member);
      this.listener.book.members.add(member);
    }
    return member;
  }

  private withdraw({ first, count }: Range): void {
    const start = parseLease(first);
    const member = start && this.members.get(start.member);
    if (!member) return;
    for (let number = start.number; number < start.number + count; number++) {
      const lease = member.leases.get(number);
      if (lease) this.listener.book.withdraw(lease);
    }
  }
}
