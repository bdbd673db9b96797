/** A shard's cursors. A call takes its member's cursor out and puts it back, so no two calls share one. */
import { LIMITS } from "../../../common/model/limits.js";
import type { GroupState } from "../../state/groups/groups.js";
import type { TopicState } from "../../state/topics.js";
import type { Needs } from "../parts.js";
import { CursorSource, QueueCursor } from "./queue-cursor.js";
import { atShardLimit } from "./refusals.js";

const IDLE_MS = 10_000;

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
  private count: number = 0;

  constructor(private readonly deps: Needs<"state" | "runs" | "journal" | "clock">) {}

  take(topic: TopicState, owner: Owner, member: string, queue: number): TakenCursor {
    const key = `${owner.id}/${member}/${queue}`;
    const known = this.idle.get(key);
    this.idle.delete(key);
    if (known && !known.cursor.source.error) return known;
    if (known) this.discard(known);
    if (this.count >= LIMITS.heldPulls) this.evictOldest();
    let source = this.sources.get(owner);
    if (!source || source.error) this.sources.set(owner, (source = new CursorSource(this.deps, topic)));
    const cursor = new QueueCursor(source, queue);
    source.cursors.add(cursor);
    this.count++;
    return { cursor, owner, key, usedAtMs: 0 };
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

  private evictOldest(): void {
    const [oldest] = this.idle.values();
    if (!oldest) throw atShardLimit(this.deps.state.shard, LIMITS.heldPulls, "pulls waiting");
    this.idle.delete(oldest.key);
    this.discard(oldest);
  }

  private discard({ cursor, owner }: TakenCursor): void {
    const { source } = cursor;
    cursor.restartAt(0);
    source.cursors.delete(cursor);
    this.count--;
    if (source.cursors.size > 0) return;
    source.close();
    if (this.sources.get(owner) === source) this.sources.delete(owner);
  }
}
