/** Works out how a settled message was settled, by replaying its subscription's history for that one message. */
import { type Checkpoint, CheckpointCause, type HistoryEntry } from "../../../../gen/gantry/store/v1/history_pb.js";
import { DeliveryState, type Standing } from "../../../../gen/gantry/v1/group_pb.js";
import { RangeSet } from "../../../common/util/range-set.js";

export type MessageOutcome = Pick<Standing, "state"> & Partial<Pick<Standing, "attempts" | "error">>;

export interface TracedMessage {
  readonly offset: number;
  readonly orderKey: string;
  /** Whether the message passes the filter that the group had just before this position. */
  passes(position: number): boolean;
}

export interface Evidence {
  /** The subscription's checkpoints and missed ranges in the message's queue, and the verdicts on the message. */
  readonly entries: readonly Pick<HistoryEntry, "position" | "kind">[];
  /** The message's dead letters that are still listed. */
  readonly letters: readonly { number: number; outcome: MessageOutcome }[];
  /** Positions at or before which entries may be missing. */
  readonly lostAt: readonly number[];
}

const UNKNOWN: MessageOutcome = { state: DeliveryState.UNKNOWN };

class OutcomeReplay {
  outcome: MessageOutcome | undefined;
  /** According to the entries so far, the group has not settled the message. */
  private isOpen: boolean = true;
  /** No entry is missing since the message was last known to be unsettled. */
  private isComplete: boolean = true;
  /** Whether the message passed the filter. Once it has, it is delivered even if the filter changes. */
  private admitted: "yes" | "perhaps" | "no" = "no";
  private isDeadLetter: boolean = false;

  constructor(private readonly message: TracedMessage) {}

  decide(outcome: MessageOutcome, isDeadLetter: boolean = false): void {
    this.outcome = outcome;
    this.isOpen = false;
    this.isDeadLetter = isDeadLetter;
  }

  noteMissingEntries(): void {
    this.decide(UNKNOWN);
    this.isOpen = true;
    this.isComplete = false;
  }

  redrive(): void {
    this.outcome = undefined;
    this.open("yes");
  }

  /** The message is settled by this position. If no entry says how, it was acknowledged or filtered out. */
  close(position: number): void {
    if (!this.isOpen) return;
    if (!this.isComplete) this.decide(UNKNOWN);
    else if (this.admitted === "yes" || this.message.passes(position))
      this.decide({ state: DeliveryState.ACKNOWLEDGED });
    else if (this.admitted === "perhaps") this.decide(UNKNOWN);
    else this.passOver(DeliveryState.FILTERED);
  }

  reach(position: number, checkpoint: Checkpoint): void {
    const { offset } = this.message;
    const { cause, to, scanned } = checkpoint;
    if (cause === CheckpointCause.START) {
      this.outcome = undefined;
      return offset < to ? this.decide({ state: DeliveryState.BEFORE_START }) : this.open("no");
    }
    const passes = (): boolean => this.message.passes(position);
    const was = this.stateAt(checkpoint);
    if (was === "unclear") this.noteMissingEntries();
    else if (was === "failed") this.open("yes");
    else if (was === "queued") this.open(this.admitted !== "no" || (offset < scanned && passes()) ? "perhaps" : "no");
    else if (cause !== CheckpointCause.GAP) this.close(position);
    else if (this.isOpen || !this.isDeadLetter) this.decide(UNKNOWN);
    if (cause !== CheckpointCause.SEEK) return;
    if (offset >= to) this.open("no");
    else if (this.isOpen)
      this.passOver(was === "failed" || passes() ? DeliveryState.PASSED_BY_SEEK : DeliveryState.FILTERED);
  }

  private open(admitted: OutcomeReplay["admitted"]): void {
    this.isOpen = this.isComplete = true;
    this.admitted = admitted;
  }

  /** After a seek back, skipping a message does not replace its first outcome. */
  private passOver(state: DeliveryState): void {
    const earlier = this.outcome?.state ?? DeliveryState.BEFORE_START;
    if (earlier === DeliveryState.BEFORE_START || earlier === DeliveryState.FILTERED) this.decide({ state });
    this.isOpen = false;
  }

  private stateAt({ passed, failed, parked, abridged, next }: Checkpoint): "settled" | "failed" | "queued" | "unclear" {
    const { offset, orderKey } = this.message;
    if (failed.includes(offset)) return "failed";
    const ranges = new RangeSet();
    ranges.addPairs(passed);
    if (!ranges.has(offset)) return abridged && offset < next ? "unclear" : "queued";
    return parked.some(({ key, from, through }) => key === orderKey && from <= offset && offset <= through)
      ? "queued"
      : "settled";
  }
}

/** The outcome of a message that its subscription has settled. */
export function outcomeOf(message: TracedMessage, { entries, letters, lostAt }: Evidence): MessageOutcome {
  const replay = new OutcomeReplay(message);
  const checkpoints = entries.flatMap(({ position, kind }) =>
    kind.case === "checkpoint" ? { position, checkpoint: kind.value } : [],
  );
  // A dead letter is replayed at the position where it was made, not at the end.
  const diedBefore = (number: number, latest: number): number =>
    Math.min(
      latest,
      ...checkpoints.flatMap(({ position, checkpoint }) => (checkpoint.lastDeadLetter >= number ? position : [])),
    );
  // Steps of one position are taken in the order in which they are added.
  const steps: [number, () => void][] = lostAt.map((position) => [position, (): void => replay.noteMissingEntries()]);
  for (const { position, kind } of entries) {
    if (kind.case === "verdict") {
      const { state, attempts, error, deadLetter } = kind.value;
      const decide = (): void => replay.decide({ state, attempts, error }, deadLetter > 0);
      if (state === DeliveryState.WAITING) steps.push([position, (): void => replay.redrive()]);
      else steps.push([deadLetter > 0 ? diedBefore(deadLetter, position) : position, decide]);
    } else if (kind.case === "missed") {
      const { start, end, orderKey } = kind.value;
      if (message.offset < start || message.offset >= end || ![message.orderKey, ""].includes(orderKey)) continue;
      steps.push([position, (): void => replay.decide(orderKey === "" ? { state: DeliveryState.MISSED } : UNKNOWN)]);
    }
  }
  for (const { number, outcome } of letters)
    steps.push([diedBefore(number, Infinity), (): void => replay.decide(outcome, true)]);
  for (const { position, checkpoint } of checkpoints)
    steps.push([position, (): void => replay.reach(position, checkpoint)]);
  for (const [, step] of steps.sort(([a], [b]) => (a === b ? 0 : a - b))) step();
  replay.close(Infinity);
  return replay.outcome!;
}
