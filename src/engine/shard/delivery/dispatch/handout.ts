import type { Stretch } from "../../../state/jumps.js";
import { Order } from "../../../../../gen/gantry/v1/group_pb.js";
import { Fifo } from "../../../../common/util/fifo.js";
import type { GroupState } from "../../../state/groups/groups.js";
import { orderKeyOf } from "../../../state/records/message-fields.js";
import type { StoredMessage } from "../../../state/records/run.js";
import type { Backlog } from "./backlog.js";
import type { Entry } from "./entry.js";
import type { Feed, Loss } from "./feed.js";
import type { Member } from "./member.js";
import type { ReadAhead } from "./read-ahead.js";
import type { Rereader } from "./rereader.js";
import type { Roster } from "./roster.js";

/** How many messages of one queue are looked at before the next queue has its turn. */
const TURN_MESSAGES = 256;

/** Why a feed's turn ended. "full": no member has room. */
type Stop = "turn" | "empty" | "paused" | "full";

/** Decides which message goes to which member: those that have waited first, then new ones in offset order. */
export class Handout {
  /** Feeds whose scan waits for a busy key or for failures to clear, and is to look again soon. */
  readonly impatient: Set<Feed> = new Set();
  private readonly parts: {
    group: GroupState;
    backlog: Backlog;
    roster: Roster;
    readAhead: ReadAhead;
    rereader: Rereader;
  };
  private readonly feeds: Fifo<Feed> = new Fifo();
  private nowMs: number = 0;
  private timeoutMs: number = 0;

  constructor(parts: Handout["parts"]) {
    this.parts = parts;
  }

  /** Gives a feed a turn in the next round. */
  list(feed: Feed): void {
    if (feed.state === "listed" || feed.state === "closed") return;
    feed.state = "listed";
    this.feeds.push(feed);
  }

  /** True if the scan has listed entries, which need another round. */
  round(nowMs: number): boolean {
    const { group, backlog, roster, readAhead } = this.parts;
    this.nowMs = nowMs;
    this.timeoutMs = Number(group.settings.ackTimeoutMs);
    roster.survey(nowMs);
    const suspectsServed = this.serve(backlog.suspects);
    const readyServed = suspectsServed && this.serve(backlog.ready);
    this.serveFollowers();
    const { offers } = backlog;
    // New messages do not overtake waiting ones that only need reading.
    while (readyServed && this.feeds.size > 0) {
      const feed = this.feeds.at(0)!;
      const { next } = feed;
      const stop = feed.state === "closed" ? undefined : this.scan(feed);
      // A feed that found no room at all keeps its turn, or rounds that come in pairs would starve it.
      if (stop === "full" && feed.next === next) break;
      this.feeds.shift();
      if (!stop) continue;
      feed.state = stop === "paused" ? "paused" : "idle";
      if (stop === "turn" || stop === "full") this.list(feed);
      readAhead.review(feed);
      if (stop === "full") break;
    }
    return backlog.offers !== offers;
  }

  /** False if the list's front is being read. */
  private serve(list: Fifo<Entry>): boolean {
    const { backlog, roster, rereader } = this.parts;
    for (let entry = backlog.front(list); entry; entry = backlog.front(list)) {
      if (entry.isTrimmed) {
        backlog.lose(entry, "trimmed");
        continue;
      }
      const member = entry.suspect ? roster.chooseForSuspect() : roster.choose();
      if (!member) return true;
      if (!entry.message) {
        rereader.reload(list);
        return false;
      }
      list.shift()!.listed = false;
      this.lend(member, entry, entry.message);
      if (entry.sequence) backlog.review(entry.sequence);
    }
    return true;
  }

  private serveFollowers(): void {
    const { backlog, roster } = this.parts;
    for (const sequence of [...backlog.flowing]) {
      const member = sequence.head?.member;
      for (let entry = sequence.firstWaiting; member && entry?.message; entry = sequence.firstWaiting) {
        if (entry.failure || entry.suspect || entry.listed || entry.isTrimmed || !roster.mayFollow(member)) break;
        this.lend(member, entry, entry.message);
      }
      if (member) backlog.review(sequence);
      // The next acknowledgement in this sequence lists it again.
      backlog.flowing.delete(sequence);
      if (sequence.feed.state === "paused") this.list(sequence.feed);
    }
  }

  private readonly lose: Loss = (feed: Feed, { start, end, jump }: Stretch): void => {
    const draft = this.parts.backlog.draftOf(feed);
    draft.passed.add(start, end);
    if (jump) return;
    draft.miss(start, end);
    this.parts.rereader.reportDamage(feed.queue, start, end);
  };

  private scan(feed: Feed): Stop {
    const { group, backlog } = this.parts;
    const stalled = feed.progress.stalled !== "";
    for (let count = 0; count < TURN_MESSAGES; count++) {
      const message = feed.peek(this.lose);
      if (!feed.caughtUp && feed.next >= feed.frontier) {
        feed.caughtUp = true;
        for (const sequence of [...feed.sequences.values()]) backlog.review(sequence);
      }
      if (!message) return "empty";
      if (stalled && feed.caughtUp) {
        // What ends the stall may happen in another queue.
        this.impatient.add(feed);
        return "paused";
      }
      if (!group.passes(message)) {
        backlog.draftOf(feed).passed.add(message.offset, message.offset + 1);
      } else {
        const stop = this.take(feed, message);
        if (stop) return stop;
      }
      feed.next = message.offset + 1;
    }
    return "turn";
  }

  private take(feed: Feed, message: StoredMessage): Stop | undefined {
    const { group, backlog, roster } = this.parts;
    const { offset } = message;
    const orderKey = feed.hasKeys ? orderKeyOf(message) : "";
    const key = backlog.sequenceKey(orderKey);
    const sequence = key === undefined ? undefined : feed.sequences.get(key);
    const { suspects } = feed.progress;
    const suspect = !suspects.isEmpty && suspects.has(offset);
    if (sequence) {
      const member = sequence.firstWaiting || sequence.parking || suspect ? undefined : sequence.head!.member;
      if (member && roster.mayFollow(member))
        return this.lend(member, backlog.admit(feed, offset, orderKey, sequence), message);
      if (group.settings.order === Order.QUEUE) return "paused";
      if (!roster.hasRoom) return "full";
      if (backlog.holdBack(sequence, message, this.nowMs)) return undefined;
      this.impatient.add(feed);
      return "paused";
    }
    const member =
      suspect && backlog.suspects.size > 0 ? undefined : suspect ? roster.chooseForSuspect() : roster.choose();
    if (member) return this.lend(member, backlog.admit(feed, offset, orderKey), message);
    if (!suspect || !roster.hasRoom) return "full";
    const entry = backlog.admit(feed, offset, orderKey);
    backlog.hold(entry, message);
    backlog.offer(entry);
    return undefined;
  }

  private lend(member: Member, entry: Entry, message: StoredMessage): undefined {
    this.parts.backlog.leave(entry);
    member.lend(entry, message, this.nowMs, this.timeoutMs);
    return undefined;
  }
}
