/** An operator's changes to one group's failed messages. Decide them and write them in the same tick. */
import { type Failure, FailureSchema, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import { DeliveryState } from "../../../../gen/gantry/v1/group_pb.js";
import type { GroupState } from "../../state/groups/groups.js";
import { ProgressDraft, type QueueDraft } from "../../state/groups/progress-draft.js";
import type { EventInit } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import type { Memberships } from "../delivery/memberships.js";
import type { FailureSpill } from "./failure-spill.js";
import type { Needs } from "../parts.js";

export type InterventionDeps = Needs<"state" | "journal" | "reader" | "logger"> & {
  memberships: Pick<Memberships, "dispatcherOf">;
  spill: FailureSpill;
};

/** A failed message of one subscription. */
export interface Target {
  readonly member: string;
  readonly queue: number;
  readonly offset: number;
}

type RedrivenLetter = Pick<Failure, "orderKey" | "error" | "priority"> & { readonly number: number };

interface MemberChanges {
  readonly draft: ProgressDraft;
  /** By queue. */
  readonly offsets: Map<number, Set<number>>;
  readonly redriven: StoredMessage[];
}

export class Intervention {
  private readonly byMember: Map<string, MemberChanges> = new Map();
  private readonly appends: EventInit[][] = [];

  /** "one append" is for spilled failures: taking them from their page and changing them must be atomic. */
  constructor(
    private readonly deps: InterventionDeps,
    private readonly group: GroupState,
    private readonly split: "as needed" | "one append" = "as needed",
  ) {}

  /** Call this once for each message, so that one message's changes are never split between two records. */
  change({ member, queue, offset }: Target): QueueDraft {
    const draft = this.changeQueue(member, queue);
    const { offsets } = this.byMember.get(member)!;
    offsets.set(queue, (offsets.get(queue) ?? new Set<number>()).add(offset));
    return draft;
  }

  /** For a change that concerns no offset. */
  changeQueue(member: string, queue: number): QueueDraft {
    let changes = this.byMember.get(member);
    if (!changes) {
      changes = { draft: new ProgressDraft(this.group.id, member), offsets: new Map(), redriven: [] };
      this.byMember.set(member, changes);
    }
    if (changes.draft.isFull && this.split === "as needed") this.appends.push(changes.draft.take());
    return changes.draft.of(queue);
  }

  /** The offsets changed so far in one queue. */
  changed({ member, queue }: Target): ReadonlySet<number> {
    return this.byMember.get(member)?.offsets.get(queue) ?? new Set();
  }

  /** Makes a dead letter due now, with its count of attempts reset to 0. Give its message if that has been read. */
  redrive(target: Target, letter: RedrivenLetter, message?: StoredMessage): void {
    const { number, orderKey, error, priority } = letter;
    const draft = this.change(target);
    if (message) this.byMember.get(target.member)!.redriven.push(message);
    draft.revived.push(number);
    draft.setVerdict({ offset: target.offset, state: DeliveryState.WAITING, attempts: 0, error: "", deadLetter: 0 });
    draft.setFailure({
      $typeName: FailureSchema.typeName,
      offset: target.offset,
      orderKey,
      state: FailureState.RETRYING,
      attempts: 0,
      error,
      retryAtMs: 0,
      deadLetter: number,
      priority,
      deferred: false,
    });
  }

  write(): void {
    const { journal, memberships, spill } = this.deps;
    for (const records of this.appends) journal.write(records);
    for (const { draft } of this.byMember.values()) journal.write(draft.take());
    for (const [member, { offsets, redriven }] of this.byMember) {
      const subscription = this.group.subscriptions.get(member);
      const dispatcher = subscription && memberships.dispatcherOf(subscription);
      for (const [queue, changed] of offsets) {
        dispatcher?.reconcile(
          queue,
          [...changed].sort((a, b) => a - b),
        );
        if (subscription) spill.grew(subscription, changed.size);
      }
      if (redriven.length > 0) dispatcher?.redriven(redriven);
    }
  }
}
