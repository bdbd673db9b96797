/** A shard's end of a pull's budget: it spends the credit that the shard is granted, and reports what it has spent. */
import type { Group } from "../../../gen/gantry/v1/group_pb.js";
import type { Clock, Timer } from "../../common/util/clock.js";
import type { GantryError } from "../../common/model/errors.js";
import type {
  Amount,
  CreditAccount,
  CreditHolder,
  CreditReport,
  Delivery,
  PullSink,
} from "../../common/model/shard-api.js";
import type { EncodedResponse } from "../../common/model/encoding/wire.js";

const NO_RESPONSE = Buffer.alloc(0);
/** How long recalled credit is kept for a message that waits for its group's limits, or to be read again. */
const HELD_BACK_MS_MAX = 2000;

type Counters = { -readonly [Field in keyof Amount]: number };
type Draft = {
  leased: Counters;
  surrendered: Counters;
  refunded: Counters;
  ended: number[];
  lastBytes: number;
  starved: boolean;
};

function emptyDraft(): Draft {
  const none = (): Counters => ({ messages: 0, bytes: 0 });
  return { leased: none(), surrendered: none(), refunded: none(), ended: [], lastBytes: 0, starved: false };
}

export class CreditSink implements PullSink, CreditHolder {
  /** Wakes the shard's member. Set it once that has joined. */
  wake: () => void = (): void => undefined;
  private readonly credit: Counters = { messages: 0, bytes: 0 };
  private draft: Draft | undefined;
  private hasAsked: boolean = false;
  private recallTimer: Timer | undefined;
  private isHeldBack: boolean = false;
  /** The credit has been recalled, and is kept for one more message. */
  private isOverstaying: boolean = false;

  constructor(
    readonly account: CreditAccount,
    private readonly clock: Clock,
    private readonly encode: (delivery: Delivery) => EncodedResponse[],
    private readonly hasRoom: () => boolean = (): boolean => true,
  ) {}

  grant({ messages, bytes }: Amount): void {
    this.credit.messages += messages;
    this.credit.bytes += bytes;
    this.hasAsked = false;
    this.cancelRecall();
    this.wake();
  }

  /**
   * The shard first gets one turn to use the last grant. If it then lacks only a permit or a large message's bytes, the
   * credit waits for them. Otherwise the shard might never have both at once. A second recall ends that wait.
   */
  recall(): void {
    if (this.isOverstaying) return this.giveBackAfter(0);
    this.recallTimer ??= this.clock.after(0, (): void => {
      if (this.isHeldBack) this.giveBackAfter(HELD_BACK_MS_MAX);
      else this.giveBack();
    });
  }

  heldBack(isHeldBack: boolean): void {
    this.isHeldBack = isHeldBack;
    if (this.isOverstaying && !isHeldBack) this.giveBackAfter(0);
  }

  roomMessages(): number {
    return this.credit.bytes > 0 && this.hasRoom() ? this.credit.messages : 0;
  }

  roomBytes(): number {
    return this.credit.bytes;
  }

  starved(): void {
    if (this.hasAsked) return;
    this.hasAsked = true;
    this.surrender(this.credit).starved = true;
  }

  charge(messages: number, bytes: number): void {
    // All but the last message fit the credit, so the last is at least as large as the excess.
    const lastBytes = messages === 1 ? bytes : Math.max(0, bytes - this.credit.bytes + 1);
    const draft = this.surrender({ messages, bytes: Math.min(bytes, this.credit.bytes) });
    draft.leased.messages += messages;
    draft.leased.bytes += bytes;
    draft.lastBytes = lastBytes;
    if (this.isOverstaying) this.giveBackAfter(0);
  }

  refund(messages: number, bytes: number, numbers: readonly number[] = []): void {
    const { refunded, ended } = this.note();
    for (const number of numbers) ended.push(number);
    refunded.messages += messages;
    refunded.bytes += bytes;
  }

  deliver(delivery: Delivery): void {
    for (const response of this.encode(delivery)) this.report(response);
  }

  changed(group: Group): void {
    this.account.changed(group);
  }

  end(error: GantryError): void {
    this.account.end(error);
  }

  drained(): void {
    this.account.drained?.();
  }

  private giveBackAfter(delayMs: number): void {
    this.cancelRecall();
    this.isOverstaying = delayMs > 0;
    this.recallTimer = this.clock.after(delayMs, (): void => this.giveBack());
  }

  private giveBack(): void {
    this.cancelRecall();
    if (this.credit.messages > 0 || this.credit.bytes > 0) this.surrender(this.credit);
  }

  private cancelRecall(): void {
    this.recallTimer?.cancel();
    this.recallTimer = undefined;
    this.isOverstaying = false;
  }

  private surrender({ messages, bytes }: Amount): Draft {
    const draft = this.note();
    draft.surrendered.messages += messages;
    draft.surrendered.bytes += bytes;
    this.credit.messages -= messages;
    this.credit.bytes -= bytes;
    return draft;
  }

  /** What is noted goes out with the next response, or by itself once the shard's step is over. */
  private note(): Draft {
    if (this.draft) return this.draft;
    queueMicrotask((): void => this.draft && this.report(NO_RESPONSE));
    return (this.draft = emptyDraft());
  }

  private report(response: EncodedResponse): void {
    const report: CreditReport = { ...(this.draft ?? emptyDraft()), response };
    this.draft = undefined;
    this.account.report(report);
  }
}
