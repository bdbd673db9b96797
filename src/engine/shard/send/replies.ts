/**
 * Replies to requests. A reply is a record in the log of the shard that has its request, found by the request's id. So
 * it does not matter where the requester and the responder are connected, which of them comes first, or who leads.
 */
import { create } from "@bufbuild/protobuf";
import type { AwaitReplyRequest, StoreReplyRequest } from "../../../../gen/gantry/peer/v1/topic_calls_pb.js";
import { type ReplyStored, ReplyStoredSchema } from "../../../../gen/gantry/store/v1/records_pb.js";
import type { ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import { type IncomingMessage, scanMessage } from "../../../common/model/encoding/message-scan.js";
import type { Receipt } from "../../../common/model/encoding/send-results.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { formatMessageId } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { Space } from "../../log/log-store.js";
import { requestFieldsOf } from "../../state/records/message-fields.js";
import { decodeEvent, heldMessage } from "../../state/records/records.js";
import { terms } from "../../state/records/terms.js";
import type { TopicState } from "../../state/topics.js";
import type { SerialId } from "../../state/transactions.js";
import { toReceivedMessage } from "../delivery/received-messages.js";
import type { Needs } from "../parts.js";
import type { SpaceHolders } from "../retention/space-holders.js";
import { KeyedTurns } from "../turns.js";

/** A requester's last call may come this long after its time, by another broker's clock. */
const KEEP_MARGIN_MS = 60_000;

/** Past this many unanswered requests, the oldest is forgotten, and is read from the log if it is needed. */
const REMEMBERED_REQUESTS_MAX = 10_000;

/** What a reply needs to know of its request. */
interface RequestFacts {
  readonly queue: number;
  readonly offset: number;
  readonly replyByMs: number;
  readonly requester: number;
}

type Waiter = (outcome: ReplyStored | GantryError | undefined) => void;

function keyOf(topic: TopicState, { epoch, serial }: SerialId): string {
  return `${topic.id}.${epoch}.${serial}`;
}

export class Replies {
  /** The nodes that took the calls bound them. */
  private readonly waiters: Map<string, Set<Waiter>> = new Map();
  /** Requests that this leader has stored and that have no reply yet, oldest first. These need no read of the log. */
  private readonly unanswered: Map<string, RequestFacts> = new Map();
  /** Storing a reply reads first and decides after. */
  private readonly turns: KeyedTurns = new KeyedTurns();

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "logger" | "counters"> & {
      space: Space;
      holders: Pick<SpaceHolders, "conceal">;
    },
  ) {}

  /** Call it in the tick in which a request is written. */
  requested(topic: TopicState, receipt: Receipt, message: IncomingMessage): void {
    const { unanswered } = this;
    unanswered.set(keyOf(topic, receipt), {
      queue: receipt.queue,
      offset: receipt.offset,
      ...requestFieldsOf(message),
    });
    if (unanswered.size > REMEMBERED_REQUESTS_MAX) unanswered.delete(unanswered.keys().next().value!);
  }

  /** Returns false if the request had a reply already. */
  async store(topic: TopicState, { id, message: bytes }: StoreReplyRequest): Promise<boolean> {
    const { journal, clock, space, holders, logger, counters } = this.deps;
    const message = scanMessage(asBuffer(bytes), 0, bytes.length);
    const key = keyOf(topic, id!);
    const storeFirst = async (): Promise<boolean> => {
      const remembered = this.remembered(key);
      if (!remembered && (await this.replyTo(topic, id!))) return false;
      const { queue, offset, replyByMs, requester } = remembered ?? (await this.readRequest(topic, id!));
      if (space.spaceShortage) throw holders.conceal(space.spaceShortage, logger);
      const storedAtMs = Math.floor(clock.wallMs());
      const held = {
        topicId: topic.id,
        queue,
        id,
        storedAtMs,
        message: message.bytes.subarray(message.start, message.end),
      };
      const keepUntilMs = Math.min(replyByMs, storedAtMs + LIMITS.requestTimeoutMs) + KEEP_MARGIN_MS;
      const reply = create(ReplyStoredSchema, { held, offset, requester, keepUntilMs });
      this.unanswered.delete(key);
      journal.write([{ case: "reply", value: reply }]);
      counters.ofTopic(topic).replies++;
      for (const wake of this.waiters.get(key) ?? []) wake(reply);
      return true;
    };
    return this.turns.run(() => [key], storeFirst);
  }

  /** Undefined if there is no reply within the wait. The caller waits for the commit before it passes one on. */
  async await(topic: TopicState, call: AwaitReplyRequest): Promise<ReceivedMessage | undefined> {
    const { state, journal, clock, counters } = this.deps;
    const id = call.id!;
    const key = keyOf(topic, id);
    const counts = counters.ofTopic(topic);
    let wake!: Waiter;
    const woken = new Promise((resolve: Waiter): void => void (wake = resolve));
    const unwatch = journal.watch(topic.id, { grew: (): void => undefined, end: wake });
    const timer = clock.after(call.waitMs, () => wake(undefined));
    // It waits from before the search, so that no reply can fall between the two.
    const waiters = this.waiters.get(key) ?? new Set<Waiter>();
    this.waiters.set(key, waiters.add(wake));
    counts.waitingRequests++;
    try {
      const remembered = this.remembered(key);
      const stored = remembered ? undefined : await this.replyTo(topic, id);
      const { requester } = remembered ?? stored ?? (await this.readRequest(topic, id));
      if (requester !== call.requester) throw this.othersRequest(id);
      const reply = stored ?? (await woken);
      if (reply instanceof GantryError) throw reply;
      if (!reply && call.isLast) counts.requestTimeouts++;
      return reply && toReceivedMessage(state.shard, heldMessage(reply.held!, reply.offset));
    } finally {
      counts.waitingRequests--;
      timer.cancel();
      unwatch();
      if (waiters.delete(wake) && waiters.size === 0) this.waiters.delete(key);
    }
  }

  /** A request that is past its time is left to the log, from which retention may have removed it. */
  private remembered(key: string): RequestFacts | undefined {
    const request = this.unanswered.get(key);
    return request && request.replyByMs > this.deps.clock.wallMs() ? request : undefined;
  }

  private async replyTo(topic: TopicState, { epoch, serial }: SerialId): Promise<ReplyStored | undefined> {
    const search = { term: terms.reply(topic.id, epoch), from: { major: serial, minor: 0 }, throughMajor: serial };
    const [hit] = await this.deps.reader.search({ ...search, limit: 1 });
    for (const record of hit?.records ?? []) {
      const event = decodeEvent(record);
      if (event.case === "reply" && event.value.held!.topicId === topic.id) return event.value;
    }
    return undefined;
  }

  private async readRequest(topic: TopicState, id: SerialId): Promise<RequestFacts> {
    this.deps.journal.proveLeadFor(id);
    const { enqueued, events } = await this.deps.reader.byId(id);
    const message = enqueued?.topicId === topic.id ? enqueued.message : undefined;
    const fields = message && requestFieldsOf(message);
    if (fields && fields.replyByMs > 0) return { queue: message.queue, offset: message.offset, ...fields };
    // A request is neither delayed nor part of a transaction.
    const isHeld = events.some(
      (event) => (event.case === "delayed" || event.case === "half") && event.value.held!.topicId === topic.id,
    );
    if (message || isHeld) {
      throw new GantryError("INVALID_ARGUMENT", `Message ${this.nameOf(id)} was not sent as a request.`, {
        hint: "Only a message that has reply_by_ms takes a reply.",
      });
    }
    throw new GantryError("MESSAGE_NOT_FOUND", `Topic ${quote(topic.name)} has no request ${this.nameOf(id)}.`, {
      hint: "Check the topic and the id; the request may also have expired.",
    });
  }

  private othersRequest(id: SerialId): GantryError {
    return new GantryError("PERMISSION_DENIED", `Request ${this.nameOf(id)} was made by another principal.`, {
      hint: "Ask for a reply as the principal that made the request, and do not share idempotency keys.",
    });
  }

  private nameOf({ epoch, serial }: SerialId): string {
    return formatMessageId({ shard: this.deps.state.shard, epoch, serial });
  }
}
