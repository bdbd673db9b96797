/** One page of one `FindMessages` call. */
import { create } from "@bufbuild/protobuf";
import {
  type FindMessagesRequest,
  type FindMessagesResponse,
  FindMessagesResponseSchema,
  type FoundMessage,
  FoundMessageSchema,
  MessageState,
} from "../../../../gen/gantry/v1/admin_pb.js";
import { isRetained } from "../../state/held-messages.js";
import { stretchesOf } from "../../state/jumps.js";
import { idempotencyKeyOf, lookupKeysOf, senderIdOf } from "../../state/records/message-fields.js";
import { heldMessage } from "../../state/records/records.js";
import { messagesMentioning, messagesOf, readRun, type Run, type StoredMessage } from "../../state/records/run.js";
import { terms } from "../../state/records/terms.js";
import type { TopicState } from "../../state/topics.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { formatMessageId, isSenderId, parseMessageId } from "../../../common/model/ids.js";
import { queuesOfKey } from "../../../common/model/messages/key-steps.js";
import type { Page } from "../../../common/model/shard-api.js";
import { receiptsOfKey } from "../send/key-uses.js";
import { type LogStore, RANK_MAX, type Term } from "../../log/log-store.js";
import { rankAfter } from "../record-hits.js";
import type { Memberships } from "../delivery/memberships.js";
import { formatToken, PageBudget, parseToken } from "./page-token.js";
import type { Needs } from "../parts.js";
import { listPendingTimers } from "../timers/pending-timers.js";
import { lostOffsets, offsetOutOfRange } from "../delivery/positions.js";
import { OVERHEAD_BYTES_MAX, toReceivedMessage } from "../delivery/received-messages.js";
import { standingBytes, GroupStates } from "./group-states.js";

/** A page ends after this many reads, full or not. */
const READS_PER_PAGE = 32;
/** Starts the token of a lookup by key that has come to the delayed messages. */
const TIMERS_TOKEN = "t";

export class Lookup {
  private readonly budget: PageBudget;
  private readonly standings: GroupStates;
  private readonly messages: FoundMessage[] = [];
  private metDamage: boolean = false;

  constructor(
    private readonly deps: Needs<"clock" | "state" | "journal" | "reader"> & {
      memberships: Pick<Memberships, "dispatcherOf" | "offsets">;
      store: Pick<LogStore, "hasUnindexedDamage">;
    },
    private readonly topic: TopicState,
    private readonly request: FindMessagesRequest,
    private readonly page: Page,
  ) {
    this.budget = new PageBudget(page.size);
    this.standings = new GroupStates(deps, topic);
  }

  async run(): Promise<FindMessagesResponse> {
    const { by } = this.request;
    const { token } = this.page;
    if (by.case === "delayed" || this.request.onlyDelayed) return this.timers(token);
    let nextPageToken = "";
    if (by.case === "id" && isSenderId(by.value)) await this.byBroughtId(by.value);
    else if (by.case === "id") await this.byId(by.value);
    else if (by.case === "at") await this.at(by.value.queue, Number(by.value.offset));
    else if (by.case === "orderKey") nextPageToken = await this.byOrderKey(by.value);
    else if (by.case === "lookupKey") nextPageToken = await this.byLookupKeyWithTimers(by.value);
    const isByKey = by.case === "orderKey" || by.case === "lookupKey";
    const mayLack = isByKey || (by.case === "id" && this.messages.length === 0);
    const damaged =
      this.metDamage || (mayLack && (this.deps.store.hasUnindexedDamage || (await this.spansRepairedLoss())));
    return create(FindMessagesResponseSchema, { messages: this.messages, nextPageToken, damaged });
  }

  private timers(token: string): Promise<FindMessagesResponse> {
    return listPendingTimers(this.deps, this.topic, { ...this.page, token }, this.request, this.budget);
  }

  /** The enqueued messages, and then the pending delayed ones. */
  private async byLookupKeyWithTimers(key: string): Promise<string> {
    const { token } = this.page;
    const isAtTimers = token.startsWith(TIMERS_TOKEN);
    const next = isAtTimers ? "" : await this.byLookupKey(key);
    if (next !== "") return next;
    const { messages, nextPageToken } = await this.timers(isAtTimers ? token.slice(TIMERS_TOKEN.length) : "");
    this.messages.push(...messages);
    return nextPageToken && TIMERS_TOKEN + nextPageToken;
  }

  /** A repair takes damaged messages out of the Index. Until they would have expired, they may be the ones wanted. */
  private async spansRepairedLoss(): Promise<boolean> {
    const { state, reader } = this.deps;
    const { topic } = this;
    const throughMs = state.segments.lostThroughMs.get(topic.id);
    if (throughMs === undefined || this.request.sinceMs > throughMs) return false;
    for (const queue of [...topic.queues.values()])
      if (queue.heldFrom < (await reader.offsetAt(topic, queue.number, throughMs + 1, "heldFrom"))) return true;
    return false;
  }

  private async byBroughtId(text: string): Promise<void> {
    for (const key of new Set([text, text.toUpperCase(), text.toLowerCase()])) {
      for (const receipt of await receiptsOfKey(this.deps, this.topic, key)) await this.byId(formatMessageId(receipt));
    }
    const id = text.toLowerCase();
    const hasId = (message: StoredMessage): boolean => senderIdOf(message) === id && !idempotencyKeyOf(message);
    await this.byLookupTerm(terms.senderId(this.topic.id, id), (run) => messagesOf(run).filter(hasId));
  }

  private async byId(text: string, mayMove: boolean = true): Promise<void> {
    const { state, journal, reader } = this.deps;
    const id = parseMessageId(text);
    if (id?.shard !== state.shard) return;
    const { enqueued, events, damaged } = await reader.byId(id);
    if (enqueued?.topicId === this.topic.id) {
      // A delayed or half message that is just being enqueued must not vanish for a moment.
      const { queue, offset } = enqueued.message;
      if (offset >= this.topic.queue(queue).committedNext) await journal.committed();
      await this.add(enqueued.message);
    }
    if (enqueued || events.some((event) => event.case === "delayCancelled")) return;
    // A commit may have made a half message into a delayed one.
    const wanted = events.some((event) => event.case === "delayed") ? "delayed" : "half";
    for (const { case: kind, value } of events) {
      if ((kind !== "half" && kind !== "delayed") || kind !== wanted || value.held!.topicId !== this.topic.id) continue;
      if (kind === "half" ? !state.transactions.get(id) : !state.timers.isAhead(value.slot!)) {
        // It may have been enqueued during the read.
        if (mayMove) return this.byId(text, false);
        break;
      }
      const message = toReceivedMessage(state.shard, heldMessage(value.held!));
      const details =
        kind === "half"
          ? { state: MessageState.UNDECIDED }
          : { state: MessageState.DELAYED, dueAtMs: BigInt(value.slot!.dueAtMs) };
      return void this.messages.push(create(FoundMessageSchema, { message, ...details }));
    }
    if (damaged) throw this.damaged(`Message ${text}`);
  }

  private async at(queue: number, offset: number): Promise<void> {
    const { topic } = this;
    if (offset >= topic.queue(queue).committedNext) return;
    const message = await this.deps.reader.messageAt(topic, queue, offset);
    const isKept = message ? isRetained(this.deps.state, topic, message) : offset >= topic.queue(queue).earliest;
    if (!isKept) throw offsetOutOfRange(topic, queue, offset);
    if (!message) throw lostOffsets(topic, queue, stretchesOf(topic.queue(queue).jumps, offset, offset + 1)[0]!);
    await this.add(message);
  }

  /** Returns the next page's token: an offset, after its queue if the key has moved on to that. */
  private async byOrderKey(key: string): Promise<string> {
    const { topic, page } = this;
    const queues = queuesOfKey(key, topic.definition);
    const mayName = topic.definition.keySteps.length > 0;
    const [, named = "", own = ""] = (mayName && /^(\d+)\/(.*)$/s.exec(page.token)) || ["", "", page.token];
    const first = named === "" ? queues[0]! : Number(named);
    for (const queue of queues.filter((one) => one >= first && topic.ownQueues.includes(one))) {
      const token = await this.byOrderKeyIn(queue, key, queue === first ? own : "");
      if (token !== "") return queue === queues[0] ? token : `${queue}/${token}`;
    }
    return "";
  }

  private async byOrderKeyIn(queue: number, key: string, token: string): Promise<string> {
    const { reader } = this.deps;
    const { topic, page } = this;
    const { sinceMs, untilMs } = this.request;
    const start =
      sinceMs > 0n ? await reader.offsetAt(topic, queue, Number(sinceMs), "heldFrom") : topic.queue(queue).heldFrom;
    const until =
      untilMs > 0n
        ? await reader.offsetAt(topic, queue, Number(untilMs), "heldFrom")
        : topic.queue(queue).committedNext;
    let from = Math.max(start, parseToken(token, 1)[0]!);
    for (let reads = 0; from < until; reads++) {
      if (reads === READS_PER_PAGE) return formatToken(from);
      const { messages, next, damaged } = await reader.messagesOfKey(topic, queue, key, {
        from,
        until,
        limit: page.size + 1,
      });
      this.metDamage ||= damaged;
      for (const message of messages) if (!(await this.add(message))) return formatToken(message.offset);
      from = next;
    }
    return "";
  }

  private byLookupKey(key: string): Promise<string> {
    return this.byLookupTerm(terms.lookupKey(this.topic.id, key), (run) =>
      messagesMentioning(run, key).filter((one) => lookupKeysOf(one).includes(key)),
    );
  }

  /** Returns the next page's token: a rank, and the id of a message that has it. */
  private async byLookupTerm(term: Term, matchesIn: (run: Run) => StoredMessage[]): Promise<string> {
    const { topic, page } = this;
    const { sinceMs, untilMs } = this.request;
    const [major, minor, epoch, serial] = parseToken(page.token, 4) as [number, number, number, number];
    const throughMajor = Math.min(untilMs > 0n ? Number(untilMs) - 1 : Infinity, RANK_MAX);
    const limit = Math.min(page.size + 1, 64);
    let from = page.token === "" ? { major: Math.min(Number(sinceMs), RANK_MAX), minor: 0 } : { major, minor };
    for (let reads = 0; reads < READS_PER_PAGE; reads++) {
      const hits = await this.deps.reader.search({ term, from, limit, throughMajor, bytesMax: 1024 * 1024 });
      if (hits.length === 0) return "";
      for (const hit of hits) {
        this.metDamage ||= hit.records.length === 0;
        // Runs that share a rank are copies of one, or come from different epochs.
        const runs = new Map(hit.records.map(readRun).map((run) => [run.epoch, run]));
        const resumes = hit.major === major && hit.minor === minor;
        for (const run of [...runs.values()].sort((a, b) => a.epoch - b.epoch)) {
          if (run.topicId !== topic.id || (resumes && run.epoch < epoch)) continue;
          for (const message of matchesIn(run)) {
            if (resumes && run.epoch === epoch && message.serial < serial) continue;
            if (!(await this.add(message))) return formatToken(hit.major, hit.minor, message.epoch, message.serial);
          }
        }
      }
      if (hits.at(-1)!.isLast) return "";
      from = rankAfter(hits.at(-1)!);
    }
    return formatToken(from.major, from.minor, 0, 0);
  }

  /** False if the page is full. A message that is removed or not committed is left out. */
  private async add(stored: StoredMessage): Promise<boolean> {
    const { topic, deps } = this;
    if (stored.offset >= topic.queue(stored.queue).committedNext || !isRetained(deps.state, topic, stored)) return true;
    const { standings, standingsCut } = await this.standings.of(stored);
    // A trim during the read leaves it settled in every group, processed or not.
    if (!isRetained(deps.state, topic, stored)) return true;
    const bytes = standings.reduce((sum, standing) => sum + standingBytes(standing), stored.end - stored.start);
    if (!this.budget.take(bytes + OVERHEAD_BYTES_MAX)) return false;
    const message = toReceivedMessage(this.deps.state.shard, stored);
    this.messages.push(create(FoundMessageSchema, { message, state: MessageState.ENQUEUED, standings, standingsCut }));
    return true;
  }

  private damaged(what: string): GantryError {
    return new GantryError("DATA_DAMAGED", `${what} in topic ${quote(this.topic.name)} is lost to damage on disk.`, {
      hint: "To list the damage, run: gantry verify",
    });
  }
}
