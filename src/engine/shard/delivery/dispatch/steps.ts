/** What one step of the dispatch core is told about time, and what it asks its driver to do. */
import type { Failure } from "../../../../../gen/gantry/store/v1/records_pb.js";
import type { Subscription } from "../../../state/groups/groups.js";
import { ProgressDraft, type QueueDraft } from "../../../state/groups/progress-draft.js";
import type { EventInit } from "../../../state/records/records.js";
import type { Run } from "../../../state/records/run.js";
import type { RunRequest } from "../../reader/run-feed.js";
import type { Damage } from "./damage-holds.js";

/** Leases follow the monotonic clock. Retries follow the wall clock, because their times are stored. */
export interface Now {
  readonly monotonicMs: number;
  readonly wallMs: number;
}

/** Asks for the first `limit` messages of a parked or boosted key in `[from, until)`. */
export interface KeyRead {
  readonly queue: number;
  readonly key: string;
  readonly from: number;
  readonly until: number;
  readonly limit: number;
}

/** Asks for the first `limit` messages of one priority in `[from, until)`. */
export interface UrgentRead {
  readonly queue: number;
  readonly priority: number;
  readonly from: number;
  readonly until: number;
  readonly limit: number;
  /** If order keys matter: from where on to look for earlier messages with the same keys. */
  readonly keysFrom: number | undefined;
}

/** Asks for redriven messages, which are read from their dead letters. */
export interface LetterRead {
  readonly queue: number;
  readonly failures: readonly Failure[];
}

export type Effect =
  | { readonly kind: "requestRuns"; readonly request: RunRequest }
  | { readonly kind: "cancelRequest"; readonly request: RunRequest }
  | { readonly kind: "releaseRun"; readonly run: Run }
  | { readonly kind: "readKey"; readonly read: KeyRead }
  | { readonly kind: "readUrgent"; readonly read: UrgentRead }
  | { readonly kind: "readLetters"; readonly read: LetterRead }
  /** The core wants to hear of this failure again when its backoff ends. */
  | { readonly kind: "scheduleRetry"; readonly queue: number; readonly failure: Failure }
  /** The message is out of attempts, and must become a dead letter. */
  | { readonly kind: "exhausted"; readonly queue: number; readonly offset: number }
  /** The group waits at these messages if `isHeld`, and has counted them as missed otherwise. */
  | { readonly kind: "damaged"; readonly damage: Damage; readonly isHeld: boolean };

export interface Decisions {
  /** Each is one append to the journal. */
  readonly appends: readonly EventInit[][];
  readonly effects: readonly Effect[];
  /** How many messages were acknowledged, how many attempts failed, and how many messages were deferred. */
  readonly acknowledged: number;
  readonly failed: number;
  readonly deferred: number;
}

/** Gathers a step's records and effects. Stored progress does not show the records until the step is over. */
export class StepOutput {
  acknowledged: number = 0;
  failed: number = 0;
  deferred: number = 0;
  private readonly draft: ProgressDraft;
  private appends: EventInit[][] = [];
  private effects: Effect[] = [];

  constructor({ group, member }: Subscription) {
    this.draft = new ProgressDraft(group.id, member);
  }

  /** Call it once for each change. */
  change(queue: number): QueueDraft {
    return this.draft.of(queue);
  }

  pass(queue: number, start: number, end: number): void {
    this.draft.pass(queue, start, end);
  }

  emit(effect: Effect): void {
    this.effects.push(effect);
  }

  /** Later changes go in another append. */
  endAppend(): void {
    const records = this.draft.take();
    if (records.length > 0) this.appends.push(records);
  }

  /** Call it between two messages' changes. */
  endAppendIfFull(): void {
    if (this.draft.isFull) this.endAppend();
  }

  take(): Decisions {
    this.endAppend();
    const { appends, effects, acknowledged, failed, deferred } = this;
    this.appends = [];
    this.effects = [];
    this.acknowledged = this.failed = this.deferred = 0;
    return { appends, effects, acknowledged, failed, deferred };
  }
}
