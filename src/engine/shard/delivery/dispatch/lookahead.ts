/**
 * Fetches urgent messages from beyond the scans, a few hundred of each priority at a time. The rest stay in the log.
 *
 * Each queue has a lane for each priority that occurs in it, which follows that priority's entries in the Index. A
 * message that a lane finds becomes a waiting one, and the scan later skips it. If earlier messages have its order key,
 * the key is boosted instead: all its messages up to the urgent one are fetched in order, and inherit the priority. So
 * what is taken ahead of the scan never leaves a gap in a key.
 */
import { Order } from "../../../../../gen/gantry/v1/group_pb.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { Fifo } from "../../../../common/util/fifo.js";
import { PackedSet } from "../../../../common/util/packed-set.js";
import { orderKeyOf } from "../../../state/records/message-fields.js";
import type { StoredMessage } from "../../../state/records/run.js";
import type { BoostedKey } from "./agenda.js";
import type { Backlog } from "./backlog.js";
import type { Backlogs } from "./backlogs.js";
import { awaitsKey } from "./moved-keys.js";
import type { KeyMessages } from "./rereads.js";
import { loadMessage } from "./run-layout.js";
import type { Scope } from "./scope.js";
import type { Sequence } from "./sequence.js";
import type { KeyRead, UrgentRead } from "./steps.js";

const READS_AT_ONCE = 4;
/** One read brings at most this many messages, and no more of a priority are read while this many are ready. */
const BATCH_MESSAGES = 256;
const BATCH_MESSAGES_CROWDED = 4;
/** Progress takes a bit for each message that urgent ones have overtaken. At this size, a queue's lanes wait. */
const PASSED_BYTES_MAX = 4 * 1024 * 1024;
const CLEARED_KEYS_MAX = 8192;

export interface UrgentMessage {
  readonly stored: StoredMessage;
  /** The message has an order key, and is the first with that key from the read's `keysFrom` on. */
  readonly isFirstOfKey: boolean;
}

/** The answer to an `UrgentRead`. The search goes on at `next`. */
export interface UrgentMessages {
  readonly messages: readonly UrgentMessage[];
  readonly next: number;
}

interface Lane {
  readonly backlog: Backlog;
  readonly priority: number;
  next: number;
  /** The lane waits for its turn to read, or is reading. */
  isBusy: boolean;
  /** The last read reached the end of the queue. The next is for new messages, and lower priorities do not wait for it. */
  isFollowing: boolean;
}

export class Lookahead {
  private readonly lanes: WeakMap<Backlog, Lane[]> = new WeakMap();
  /** By priority: the lanes that have something to read, in the order of their turns. */
  private readonly due: (Fifo<Lane> | undefined)[] = [];
  private dueCount: number = 0;
  private readonly laneReads: Map<UrgentRead, Lane> = new Map();
  private readonly keyReads: Map<KeyRead, BoostedKey<Backlog> & { priority: number }> = new Map();
  /** How far recent keys have been fetched, so that a key's next urgent message does not search from the scan again. */
  private readonly cleared: Map<string, { backlog: Backlog; next: number }> = new Map();

  constructor(
    private readonly scope: Scope,
    private readonly backlogs: Backlogs,
  ) {}

  /** Some lane has yet to get its turn. */
  get hasDueLanes(): boolean {
    return this.dueCount > 0;
  }

  /** The highest priority of which a backlog is being read. Lower ones should wait for it. */
  get awaitedPriority(): number {
    let highest = 0;
    for (const { priority, isFollowing } of this.laneReads.values())
      if (!isFollowing) highest = Math.max(highest, priority);
    for (const { priority } of this.keyReads.values()) highest = Math.max(highest, priority);
    return highest;
  }

  /** Starts the reads that there is room for, highest priority first. */
  start(): void {
    if (this.scope.softState.retriesOnly) return;
    const { agenda } = this.backlogs;
    for (const backlog of agenda.prioritized) this.lineUpLanes(backlog);
    agenda.prioritized.clear();
    for (let priority = LIMITS.priority; priority > 0; priority--) {
      const { readyCount, boosts } = agenda.level(priority);
      const lanes = this.due[priority];
      if (readyCount >= BATCH_MESSAGES) continue;
      while (this.mayRead && boosts.size > 0) this.readKey(boosts.shift()!, priority, boosts.size);
      for (let left = lanes?.size ?? 0; left > 0 && this.mayRead; left--) {
        this.dueCount--;
        this.readLane(lanes!.shift()!);
      }
    }
  }

  supplyLane(read: UrgentRead, { messages, next }: UrgentMessages): void {
    const lane = this.laneReads.get(read)!;
    const { backlog, priority } = lane;
    this.laneReads.delete(read);
    if (backlog.state === "closed") return;
    lane.isBusy = false;
    lane.isFollowing = next >= read.until;
    this.backlogs.agenda.prioritized.add(backlog);
    if (this.isHeldUp(backlog)) return;
    lane.next = next;
    for (const { stored, isFirstOfKey } of messages) {
      if (!backlog.scan.isOpen(stored.offset) || !this.scope.subscription.group.passes(stored)) continue;
      const key = this.scope.sequenceKey(orderKeyOf(stored));
      if (key !== undefined) this.backlogs.trackKeys();
      if (key === undefined) this.take(backlog, stored, undefined, priority);
      else if (isFirstOfKey && !backlog.sequences.has(key) && !awaitsKey(this.scope.awaitedIn(backlog.queue), key)) {
        this.take(backlog, stored, backlog.sequenceOf(key), priority);
        this.noteCleared(backlog, key, stored.offset + 1);
      } else backlog.boost(backlog.sequenceOf(key), stored.offset, priority);
    }
  }

  /** False if the read is not one of the lookahead's. */
  supplyKey(read: KeyRead, { messages, next, damaged }: KeyMessages): boolean {
    const boosted = this.keyReads.get(read);
    if (!boosted) return false;
    const { backlog, sequence, boost } = boosted;
    this.keyReads.delete(read);
    boost.isFetching = false;
    if (backlog.state === "closed" || sequence.boost !== boost) return true;
    // Only the scan decides whether a key may go past damage.
    if (damaged || this.isAtDamage(backlog)) sequence.boost = undefined;
    else if (!sequence.parking) {
      for (const stored of messages) {
        if (!backlog.scan.isOpen(stored.offset)) continue;
        if (this.scope.subscription.group.passes(stored)) this.take(backlog, stored, sequence, 0);
        else {
          backlog.scan.takeAhead(stored.offset);
          this.scope.output.pass(backlog.queue, stored.offset, stored.offset + 1);
        }
      }
      this.noteCleared(backlog, sequence.key, (boost.next = next));
    }
    backlog.review(sequence);
    return true;
  }

  private get mayRead(): boolean {
    return this.laneReads.size + this.keyReads.size < READS_AT_ONCE;
  }

  /** Lines up the queue's lanes that have messages to find. */
  private lineUpLanes(backlog: Backlog): void {
    if (backlog.state === "closed") return;
    const lanes = this.lanes.get(backlog) ?? [];
    this.lanes.set(backlog, lanes);
    for (let priority = 1; priority <= LIMITS.priority; priority++) {
      if (!backlog.scan.source.priorityEnds?.[priority]) continue;
      const lane = (lanes[priority] ??= { backlog, priority, next: 0, isBusy: false, isFollowing: false });
      if (!lane.isBusy && this.spanOf(lane)) this.lineUp(lane);
    }
  }

  private lineUp(lane: Lane): void {
    lane.isBusy = true;
    (this.due[lane.priority] ??= new Fifo()).push(lane);
    this.dueCount++;
  }

  /** The offsets that the lane has yet to search, if there are any. */
  private spanOf({ backlog: { scan }, priority, next }: Lane): { from: number; until: number } | undefined {
    const from = scan.nextOpen(Math.max(next, scan.next));
    const until = Math.min(scan.source.priorityEnds![priority]!, scan.source.committedNext);
    return from < until ? { from, until } : undefined;
  }

  private readLane(lane: Lane): void {
    const { backlog, priority } = lane;
    const span = backlog.state === "closed" ? undefined : this.spanOf(lane);
    if (!span) return void (lane.isBusy = false);
    if (this.isHeldUp(backlog)) return this.lineUp(lane);
    const keysFrom = this.scope.order === Order.KEY ? backlog.scan.nextOpen(backlog.scan.next) : undefined;
    const read = { queue: backlog.queue, priority, ...span, limit: BATCH_MESSAGES, keysFrom };
    this.laneReads.set(read, lane);
    this.scope.output.emit({ kind: "readUrgent", read });
  }

  private readKey(boosted: BoostedKey<Backlog>, priority: number, othersWaiting: number): void {
    const { backlog, sequence, boost } = boosted;
    if (backlog.state === "closed" || sequence.boost !== boost) return;
    const { key } = sequence;
    const cleared = this.cleared.get(key);
    const until = boost.through + 1;
    const from = Math.max(boost.next, backlog.scan.next, cleared?.backlog === backlog ? cleared.next : 0);
    const fairShare = Math.floor(BATCH_MESSAGES / (1 + othersWaiting));
    const limit = backlog.isCrowded ? BATCH_MESSAGES_CROWDED : Math.max(BATCH_MESSAGES_CROWDED, fairShare);
    const read = { queue: backlog.queue, key, from: Math.min(backlog.scan.nextOpen(from), until), until, limit };
    this.keyReads.set(read, { ...boosted, priority });
    this.scope.output.emit({ kind: "readKey", read });
  }

  private take(backlog: Backlog, stored: StoredMessage, sequence: Sequence | undefined, priority: number): void {
    backlog.scan.takeAhead(stored.offset);
    backlog.keepCopy(backlog.add(stored.offset, sequence, { priority }), loadMessage(stored));
  }

  private noteCleared(backlog: Backlog, key: string, next: number): void {
    if (this.cleared.size >= CLEARED_KEYS_MAX) this.cleared.clear();
    this.cleared.set(key, { backlog, next });
  }

  /** What stops the queue's scan stops its lanes too. */
  private isHeldUp(backlog: Backlog): boolean {
    const { passed, stalled } = backlog.scan.progress;
    if (stalled !== "" || (passed instanceof PackedSet && passed.bytes >= PASSED_BYTES_MAX)) return true;
    return (
      this.scope.order === Order.KEY && (this.scope.awaitedIn(backlog.queue) === "any" || this.isAtDamage(backlog))
    );
  }

  /** The scan waits at damaged messages, which may have any key. */
  private isAtDamage({ queue }: Backlog): boolean {
    const { damage } = this.scope.softState;
    return !damage.isEmpty && damage.list().some((held) => held.queue === queue && held.key === undefined);
  }
}
