/**
 * Holds a group's fetches to its rate limit and its cap on messages in flight. To the group's gate they are one more
 * spender beside the dispatcher, with a single member. A message is in flight until a commit passes it.
 */
import { create } from "@bufbuild/protobuf";
import { type MemberLoad, MemberLoadSchema } from "../../../../gen/gantry/peer/v1/flow_pb.js";
import { LIMITS } from "../../../common/model/limits.js";
import { RangeSet } from "../../../common/util/range-set.js";
import type { Background } from "../background.js";
import type { Gate, Holder, Spender } from "../delivery/flow/gate.js";

export class FetchPermits implements Spender, Holder {
  readonly view: Spender["view"] = { members: [this] };
  /** By queue: the offsets that were handed out and are not committed. */
  private readonly held: Map<number, RangeSet> = new Map();
  /** The queues that have been refused, in the order of their turns. One keeps its place between two fetches. */
  private readonly turns: Map<number, (() => void) | undefined> = new Map();

  /** `isCapped` says whether the group has a cap. Without one, what is in flight is not counted. */
  constructor(
    private readonly gate: Gate,
    private readonly background: Background,
    private readonly isCapped: () => boolean,
  ) {
    gate.add(this);
  }

  get leases(): { size: number } {
    let size = 0;
    for (const held of this.held.values()) size += held.size;
    return { size };
  }

  get awaitsPermit(): boolean {
    for (const wake of this.turns.values()) if (wake) return true;
    return false;
  }

  describeLoad(): MemberLoad {
    return create(MemberLoadSchema, { room: this.awaitsPermit ? LIMITS.pullMessages : 0 });
  }

  /** Whether this message may go out. If not, `wake` is called when there is a permit. */
  take(queue: number, offset: number, wake: () => void): boolean {
    const permit = this.gate.permitOf(this);
    if (!permit || permit.left <= 0) {
      this.turns.set(queue, wake);
      this.report();
      return false;
    }
    permit.left--;
    this.turns.delete(queue);
    if (!this.isCapped()) return true;
    if (!this.held.has(queue)) this.held.set(queue, new RangeSet());
    this.held.get(queue)!.add(offset, offset + 1);
    return true;
  }

  fetchEnded(queue: number): void {
    if (this.turns.has(queue)) this.turns.set(queue, undefined);
  }

  /** Only the queue's offsets in `[start, end)` are still in flight. */
  keep(queue: number, start: number, end: number): void {
    const held = this.held.get(queue);
    if (!held) return;
    const { size } = held;
    held.remove(0, start);
    if (end < held.end) held.remove(end, held.end);
    if (held.isEmpty) this.held.delete(queue);
    if (held.size < size) this.report();
  }

  /** The gate has a permit. The fetches use it before any I/O is handled. */
  wake(): void {
    for (const wake of [...this.turns.values()]) wake?.();
    this.background.after(0, () => this.gate.finished(this));
  }

  private report(): void {
    if (!this.gate.permitOf(this)) this.gate.finished(this);
  }
}
