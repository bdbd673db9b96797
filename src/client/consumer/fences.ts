/**
 * When a consumer fails or releases a message, the broker withdraws the later ones of its sequence. Until that news
 * arrives they look like any others, so a fence keeps them from starting.
 */
import {
  appendSpan,
  forEachIn,
  type LeasedRun,
  partsIn,
  type SequenceKey,
  type ShardMember,
  type Span,
  WAITING,
} from "./leased-run.js";

/** Far more than a stream can have in transit, so the oldest fence has long been passed when it is forgotten. */
const FENCES_MAX = 2 * 65_536;

interface Fence {
  /** The earliest message that was failed or released. Earlier leases pass. */
  lease: number;
  offset: number;
  /** Resolves once the broker knows of the latest break. */
  known: Promise<void>;
  /** Messages that wait for the broker to say whether their leases are alive, in the order received. */
  held: Span[];
  checking: boolean;
}

export class Fences {
  private readonly byMember: Map<ShardMember, Map<SequenceKey, Fence>> = new Map();

  /** `onLift` gets the held messages that turned out to be alive. */
  constructor(private readonly onLift: (key: SequenceKey, spans: Span[]) => void) {}

  get isEmpty(): boolean {
    return this.byMember.size === 0;
  }

  /** Call it once the settler has the failure or release. `followers` are later messages that had passed already. */
  raise(run: LeasedRun, index: number, key: SequenceKey, followers: Span[]): void {
    const { member } = run;
    let fences = this.byMember.get(member);
    if (!fences) this.byMember.set(member, (fences = new Map()));
    const known = member.settler.flushed();
    const fence = fences.get(key) ?? { lease: Infinity, offset: Infinity, known, held: [], checking: false };
    fence.lease = Math.min(fence.lease, run.firstLease + index);
    fence.offset = Math.min(fence.offset, run.offsetOf(index));
    fence.known = known;
    fences.delete(key);
    fences.set(key, fence);
    if (fences.size > FENCES_MAX) fences.delete(fences.keys().next().value!);
    if (followers.length === 0) return;
    fence.held = followers.concat(fence.held);
    void this.check(member, key, fence);
  }

  /**
   * Returns whether a fence now holds the message back. The message that broke the sequence passes, because it can only
   * come as a new delivery. A later message may be a withdrawn follower, or may be new because another member has dealt
   * with the first. Only the broker can tell which, so it is asked.
   */
  holds(run: LeasedRun, index: number, key: SequenceKey): boolean {
    const { member } = run;
    const fence = this.byMember.get(member)?.get(key);
    if (!fence || run.firstLease + index < fence.lease) return false;
    if (run.offsetOf(index) === fence.offset && partsIn(WAITING, fence.held).length === 0) {
      this.remove(member, key, fence);
      return false;
    }
    appendSpan(fence.held, run, index, index + 1);
    void this.check(member, key, fence);
    return true;
  }

  forget(member: ShardMember): void {
    this.byMember.delete(member);
  }

  private remove(member: ShardMember, key: SequenceKey, fence: Fence): void {
    const fences = this.byMember.get(member);
    if (fences?.get(key) === fence) fences.delete(key);
    if (fences?.size === 0) this.byMember.delete(member);
  }

  private async check(member: ShardMember, key: SequenceKey, fence: Fence): Promise<void> {
    if (fence.checking) return;
    fence.checking = true;
    while (fence.held.length > 0) {
      const { known } = fence;
      await known;
      const asked = partsIn(WAITING, fence.held);
      if (asked.length > 0) forEachIn(WAITING, await member.settler.extend(asked), (run, at) => run.end(at, at + 1));
      fence.held = partsIn(WAITING, fence.held);
      // A lease that is still alive was handed out after the break, and so were all later leases.
      if (known !== fence.known || partsIn(WAITING, asked).length === 0) continue;
      this.remove(member, key, fence);
      this.onLift(key, fence.held.splice(0));
    }
    fence.checking = false;
  }
}
