/** A shard's cursors. A call takes its member's cursor out and puts it back, so no two calls share one. */
import { LIMITS } from "../../../common/model/limits.js";
import type { GroupState } from "../../state/groups/groups.js";
import type { TopicState } from "../../state/topics.js";
import type { Needs } from "../parts.js";
import { CursorSource, QueueCursor } from "./queue-cursor.js";
import { atShardLimit } from "./refusals.js";

const IDLE_MS = 10_000;
/** A member that has pulled since then still reads the queue, beside the new one. */
const HANDED_OVER_MS = 100;

type Owner = GroupState | TopicState;

export interface TakenCursor {
  readonly cursor: QueueCursor;
  readonly owner: Owner;
  readonly key: string;
  usedAtMs: number;
}

export class CursorPool {
  private readonly sources: Map<Owner, CursorSource> = new Map();
  /** The one that has been unused longest comes first. */
  private readonly idle: Map<string, TakenCursor> = new Map();
  /** The newest cursor of each queue of each group. */
  private readonly newest: Map<string, TakenCursor> = new Map();
  private count: number = 0;

  constructor(private readonly deps: Needs<"state" | "runs" | "journal" | "clock">) {}

  take(topic: TopicState, owner: Owner, member: string, queue: number): TakenCursor {
    const key = `${owner.id}/${member}/${queue}`;
    const known = this.idle.get(key);
    this.idle.delete(key);
    if (known && !known.cursor.source.error) return known;
    if (known) this.discard(known);
    const place = `${owner.id}/${queue}`;
    this.discardPredecessor(place);
    if (this.count >= LIMITS.heldPulls) this.evictOldest();
    let source = this.sources.get(owner);
    if (!source || source.error) this.sources.set(owner, (source = new CursorSource(this.deps, topic)));
    const cursor = new QueueCursor(source, queue);
    source.cursors.add(cursor);
    this.count++;
    const taken = { cursor, owner, key, usedAtMs: 0 };
    if (owner !== topic) this.newest.set(place, taken);
    return taken;
  }

  putBack(taken: TakenCursor): void {
    if (this.idle.has(taken.key) || taken.cursor.source.error) return this.discard(taken);
    taken.usedAtMs = this.deps.clock.monotonicMs();
    taken.cursor.rest();
    this.idle.set(taken.key, taken);
  }

  /** Has the calls that wait look again. */
  wake(owner: Owner): void {
    this.sources.get(owner)?.wakeAll();
  }

  sweep(): void {
    const beforeMs = this.deps.clock.monotonicMs() - IDLE_MS;
    while ((this.idle.values().next().value?.usedAtMs ?? Infinity) <= beforeMs) this.evictOldest();
  }

  /** Once a queue has changed hands, what is read ahead for its last member only takes from the others' share. */
  private discardPredecessor(place: string): void {
    const last = this.newest.get(place);
    if (!last || this.idle.get(last.key) !== last) return;
    if (last.usedAtMs > this.deps.clock.monotonicMs() - HANDED_OVER_MS) return;
    this.idle.delete(last.key);
    this.discard(last);
  }

  private evictOldest(): void {
    const [oldest] = this.idle.values();
    if (!oldest) throw atShardLimit(this.deps.state.shard, LIMITS.heldPulls, "pulls waiting");
    this.idle.delete(oldest.key);
    this.discard(oldest);
  }

  private discard(taken: TakenCursor): void {
    const { cursor, owner } = taken;
    const { source } = cursor;
    const place = `${owner.id}/${cursor.queue}`;
    if (this.newest.get(place) === taken) this.newest.delete(place);
    cursor.restartAt(0);
    source.cursors.delete(cursor);
    this.count--;
    if (source.cursors.size > 0) return;
    source.close();
    if (this.sources.get(owner) === source) this.sources.delete(owner);
  }
}
