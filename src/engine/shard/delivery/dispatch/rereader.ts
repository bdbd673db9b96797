import { Fifo } from "../../../../common/util/fifo.js";
import type { GroupState } from "../../../state/groups/groups.js";
import type { StoredMessage } from "../../../state/records/run.js";
import type { TopicState } from "../../../state/topics.js";
import type { Needs } from "../../parts.js";
import type { Backlog } from "./backlog.js";
import type { Entry, Parking, Sequence } from "./entry.js";

const RELOAD_ENTRIES_MAX = 1024;
const RELOAD_BYTES = 1024 * 1024;
const REFILL_ENTRIES_MAX = 512;
const CROWDED_REFILL_ENTRIES_MAX = 4;
const REFILLS_AT_ONCE = 4;

/** A seek closes the feed, and a failure parks its key afresh. */
function isCurrent(sequence: Sequence, parking: Parking): boolean {
  return sequence.feed.state !== "closed" && sequence.parking === parking;
}

/** An Index that was rebuilt from a damaged log does not know what it lacks, but the count of parked messages does. */
function comesUpShort({ feed, key, filtered }: Sequence, { next, through, entries }: Parking): boolean {
  const stored = feed.progress.parked.get(key);
  return next > through && !filtered && stored !== undefined && !stored.cut && stored.count > entries;
}

/** Reads messages that the scan has gone past: those of waiting entries, and those of parked keys. */
export class Rereader {
  private readonly deps: Needs<"reader" | "background" | "logger"> & { budgetBytes(): number };
  private readonly topic: TopicState;
  private readonly group: GroupState;
  private readonly backlog: Backlog;
  private readonly done: () => void;
  private readonly toRefill: Fifo<{ sequence: Sequence; parking: Parking }> = new Fifo();
  private refills: number = 0;
  private reloading: boolean = false;

  constructor(
    deps: Rereader["deps"],
    of: { topic: TopicState; group: GroupState; backlog: Backlog },
    done: () => void,
  ) {
    this.deps = deps;
    this.topic = of.topic;
    this.group = of.group;
    this.backlog = of.backlog;
    this.done = done;
  }

  /** Reads the message of the list's first entry, and of others that will be wanted soon. */
  reload(list: Fifo<Entry>): void {
    if (this.reloading) return;
    this.reloading = true;
    const entries = this.gather(list);
    this.deps.background.run(async () => {
      const found = await this.read(entries);
      this.reloading = false;
      for (const entry of entries) {
        if (entry.gone || entry.member || entry.feed.state === "closed" || !found.has(entry.offset)) continue;
        const message = found.get(entry.offset);
        if (message) this.backlog.hold(entry, message, entry === entries[0]);
        // Progress of a sequence is only ever made at its head.
        else if (entry.isFirst) this.lose(entry);
      }
      this.done();
    });
  }

  wantRefill(sequence: Sequence, parking: Parking): void {
    this.toRefill.push({ sequence, parking });
  }

  startRefills(): void {
    while (this.refills < REFILLS_AT_ONCE && this.toRefill.size > 0) {
      const { sequence, parking } = this.toRefill.shift()!;
      if (isCurrent(sequence, parking)) this.deps.background.run(() => this.refill(sequence, parking));
    }
  }

  private gather(list: Fifo<Entry>): Entry[] {
    const first = list.at(0)!;
    const redriven = Boolean(first.failure?.deadLetter);
    const withFollowers = !redriven && this.backlog.heldBytes < this.deps.budgetBytes();
    const entries: Entry[] = [];
    for (
      let index = 0;
      index < Math.min(list.size, RELOAD_ENTRIES_MAX) && entries.length < RELOAD_ENTRIES_MAX;
      index++
    ) {
      let entry: Entry | undefined = list.at(index)!;
      if (entry.feed !== first.feed || entry.gone || entry.message) continue;
      for (; entry && entries.length < RELOAD_ENTRIES_MAX; entry = withFollowers ? entry.next : undefined) {
        const fits = Boolean(entry.failure?.deadLetter) === redriven && (redriven || entry.offset >= first.offset);
        if (fits && !entry.message) entries.push(entry);
      }
    }
    return redriven ? entries : entries.sort((a, b) => a.offset - b.offset);
  }

  private async read(entries: readonly Entry[]): Promise<Map<number, StoredMessage | undefined>> {
    const { reader } = this.deps;
    const { feed, failure } = entries[0]!;
    const bytesMax = Math.max(1, Math.min(RELOAD_BYTES, this.deps.budgetBytes() - this.backlog.heldBytes));
    if (!failure?.deadLetter) {
      const offsets = entries.map(({ offset }) => offset);
      return reader.messagesAt(this.topic, feed.queue, offsets, bytesMax);
    }
    const found = new Map<number, StoredMessage | undefined>();
    let bytes = 0;
    for (const entry of entries.slice(0, 64)) {
      const message = await reader.failedMessage(this.topic, this.group.id, feed.queue, entry.failure!);
      found.set(entry.offset, message);
      bytes += message?.bytes.length ?? 0;
      if (bytes >= bytesMax) break;
    }
    return found;
  }

  private lose(entry: Entry): void {
    if (entry.isTrimmed) return this.backlog.lose(entry, "trimmed");
    this.reportDamage(entry.feed.queue, entry.offset, entry.offset + 1);
    this.backlog.lose(entry, "damaged");
  }

  reportDamage(queue: number, start: number, end: number): void {
    const place = { topic: this.topic.name, group: this.group.settings.name, queue, from: start, through: end - 1 };
    this.deps.logger.error(place, "Damaged messages are passed over, and counted as missed");
  }

  private async refill(sequence: Sequence, parking: Parking): Promise<void> {
    const { backlog, topic } = this;
    const { feed, key } = sequence;
    const until = parking.through + 1;
    const from = Math.min(Math.max(parking.next, topic.queue(feed.queue).earliest), until);
    const limit = backlog.isCrowded ? CROWDED_REFILL_ENTRIES_MAX : REFILL_ENTRIES_MAX;
    this.refills++;
    const { messages, next, damaged } = await this.deps.reader.messagesOfKey(topic, feed.queue, key, {
      from,
      until,
      limit,
    });
    this.refills--;
    parking.refilling = false;
    if (isCurrent(sequence, parking)) {
      parking.next = next;
      const passing = messages.filter(this.group.passes);
      sequence.filtered ||= passing.length < messages.length;
      for (const message of passing) {
        const entry = backlog.admit(feed, message.offset, key, sequence);
        entry.parked = true;
        parking.entries++;
        backlog.hold(entry, message);
      }
      if (damaged || comesUpShort(sequence, parking)) {
        this.reportDamage(feed.queue, from, next);
        backlog.draftOf(feed).missSome(key, from, next);
      }
      backlog.review(sequence);
    }
    this.done();
  }
}
