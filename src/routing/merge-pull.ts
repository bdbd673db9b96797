import { equals } from "@bufbuild/protobuf";
import { PullResponseSchema } from "../../gen/gantry/v1/consumer_pb.js";
import { type Group, GroupSchema } from "../../gen/gantry/v1/group_pb.js";
import type { Clock, Timer } from "../model/clock.js";
import type { GantryError } from "../model/errors.js";
import { LIMITS } from "../model/limits.js";
import type { GroupRef, JoinOptions, Membership, PullSink, ShardApi } from "../model/shard-api.js";
import { encode } from "../rpc/codec.js";
import type { Outlet } from "./outlet.js";
import { askEach, type ShardLookup } from "./shard-lookup.js";

export interface PullPlan {
  readonly ref: GroupRef;
  readonly shards: readonly number[];
  readonly member: JoinOptions;
  readonly maxMessages: number;
  readonly maxBytes: number;
}

/**
 * The memberships of one pull, under one budget. Left alone, the shard whose lease ended would always take the freed
 * room itself. So when room comes back the shards get first refusal in turn, for a pass of the event loop.
 */
class MergedPull {
  private readonly outlet: Outlet;
  private readonly clock: Clock;
  private readonly shards: readonly number[];
  private readonly memberships: Map<number, Membership> = new Map();
  private messagesLeft: number;
  private bytesLeft: number;
  private group: Group;
  private started: boolean = false;
  private turn: number = 0;
  /** Set while the shard whose turn it is has the room to itself. */
  private turnTimer: Timer | undefined;

  constructor({ ref, shards, maxMessages, maxBytes }: PullPlan, outlet: Outlet, clock: Clock) {
    this.outlet = outlet;
    this.clock = clock;
    this.shards = shards;
    this.messagesLeft = maxMessages;
    this.bytesLeft = maxBytes;
    this.group = ref.group.settings!;
    outlet.onRoom((): void => this.startTurn());
    outlet.onClose((): void => this.turnTimer?.cancel());
  }

  sinkOf(shard: number): PullSink {
    return {
      roomMessages: (): number => (this.mayDeliver(shard) ? this.messagesLeft : 0),
      roomBytes: (): number => (this.mayDeliver(shard) ? Math.min(this.bytesLeft, LIMITS.responseBytes) : 0),
      charge: (bytes: number): void => {
        this.messagesLeft--;
        this.bytesLeft -= bytes;
      },
      refund: (messages: number, bytes: number): void => {
        const wasSpent = this.messagesLeft <= 0 || this.bytesLeft <= 0;
        this.messagesLeft += messages;
        this.bytesLeft += bytes;
        if (wasSpent) this.startTurn();
        else this.wakeAll();
      },
      deliver: (response: Buffer): void => this.outlet.write(response),
      changed: (group: Group): void => this.announce(group),
      end: (error: GantryError): void => this.outlet.end(error),
    };
  }

  add(shard: number, membership: Membership): void {
    this.memberships.set(shard, membership);
    this.outlet.onClose((cause: "ended" | "lost"): void => membership.leave(cause === "lost" ? "lost" : "stopped"));
  }

  start(): void {
    const members = this.shards.map((shard: number): string => this.memberships.get(shard)!.handle);
    this.outlet.write(encode(PullResponseSchema, { group: this.group, members }));
    this.started = true;
    this.wakeAll();
  }

  private mayDeliver(shard: number): boolean {
    if (this.turnTimer && this.shards[this.turn] !== shard) return false;
    return this.started && this.messagesLeft > 0 && this.bytesLeft > 0 && this.outlet.hasRoom();
  }

  /** Every shard reports the same change. */
  private announce(group: Group): void {
    if (equals(GroupSchema, group, this.group)) return;
    this.group = group;
    if (this.started) this.outlet.write(encode(PullResponseSchema, { group }));
  }

  private startTurn(): void {
    if (!this.started || this.outlet.closed) return;
    if (this.shards.length === 1) return this.wakeAll();
    if (!this.turnTimer) this.turn = (this.turn + 1) % this.shards.length;
    this.memberships.get(this.shards[this.turn]!)!.wake();
    // Set after the wake, so that the shard runs first.
    this.turnTimer ??= this.clock.after(0, (): void => {
      this.turnTimer = undefined;
      this.wakeAll();
    });
  }

  private wakeAll(): void {
    if (this.started && !this.outlet.closed) for (const membership of this.memberships.values()) membership.wake();
  }
}

/** Joins every shard and starts the stream. If this throws, ending the outlet leaves the shards that were joined. */
export async function mergePull(lookup: ShardLookup, plan: PullPlan, outlet: Outlet, clock: Clock): Promise<void> {
  const pull = new MergedPull(plan, outlet, clock);
  await askEach(lookup, plan.shards, async (shard: ShardApi): Promise<void> => {
    pull.add(shard.id, await shard.join(plan.ref, plan.member, pull.sinkOf(shard.id)));
  });
  pull.start();
}
