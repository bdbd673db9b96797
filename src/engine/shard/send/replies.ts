/**
 * Replies to requests. A reply is a record in the log of the shard that has its request, found by the request's id. So
 * it does not matter where the requester and the responder are connected, which of them comes first, or who leads.
 */
import { create } from "@bufbuild/protobuf";
import type { AwaitReplyRequest, StoreReplyRequest } from "../../../../gen/gantry/peer/v1/topic_calls_pb.js";
import { type ReplyStored, ReplyStoredSchema } from "../../../../gen/gantry/store/v1/records_pb.js";
import type { ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import { scanMessage } from "../../../common/model/encoding/message-scan.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { formatMessageId } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { Space } from "../../log/log-store.js";
import { requestFieldsOf } from "../../state/records/message-fields.js";
import { decodeEvent, heldMessage } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import { terms } from "../../state/records/terms.js";
import type { TopicState } from "../../state/topics.js";
import type { SerialId } from "../../state/transactions.js";
import { toReceivedMessage } from "../delivery/received-messages.js";
import type { Needs } from "../parts.js";
import type { SpaceHolders } from "../retention/space-holders.js";
import { KeyedTurns } from "../turns.js";

/** A requester's last call may come this long after its time, by another broker's clock. */
const KEEP_MARGIN_MS = 60_000;

type Waiter = (outcome: ReplyStored | GantryError | undefined) => void;

function keyOf(topic: TopicState, { epoch, serial }: SerialId): string {
  return `${topic.id}.${epoch}.${serial}`;
}

export class Replies {
  /** The nodes that took the calls bound them. */
  private readonly waiters: Map<string, Set<Waiter>> = new Map();
  /** Storing a reply reads first and decides after. */
  private readonly turns: KeyedTurns = new KeyedTurns();

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "logger" | "counters"> & {
      space: Space;
      holders: Pick<SpaceHolders, "conceal">;
    },
  ) {}

  /** Returns false if the request had a reply already. */
  async store(topic: TopicState, { id, message: bytes }: StoreReplyRequest): Promise<boolean> {
    const { journal, clock, space, holders, logger, counters } = this.deps;
    const message = scanMessage(asBuffer(bytes), 0, bytes.length);
    const key = keyOf(topic, id!);
    const storeFirst = async (): Promise<boolean> => {
      if (await this.replyTo(topic, id!)) return false;
      const request = await this.requestWith(topic, id!);
      if (space.spaceShortage) throw holders.conceal(space.spaceShortage, logger);
      const { replyByMs, requester } = requestFieldsOf(request);
      const storedAtMs = Math.floor(clock.wallMs());
      const { queue, offset } = request;
      const held = {
        topicId: topic.id,
        queue,
        id,
        storedAtMs,
        message: message.bytes.subarray(message.start, message.end),
      };
      const keepUntilMs = Math.min(replyByMs, storedAtMs + LIMITS.requestTimeoutMs) + KEEP_MARGIN_MS;
      const reply = create(ReplyStoredSchema, { held, offset, requester, keepUntilMs });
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
      const stored = await this.replyTo(topic, id);
      const { requester } = stored ?? requestFieldsOf(await this.requestWith(topic, id));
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

  private async replyTo(topic: TopicState, { epoch, serial }: SerialId): Promise<ReplyStored | undefined> {
    const search = { term: terms.reply(topic.id, epoch), from: { major: serial, minor: 0 }, throughMajor: serial };
    const [hit] = await this.deps.reader.search({ ...search, limit: 1 });
    for (const record of hit?.records ?? []) {
      const event = decodeEvent(record);
      if (event.case === "reply" && event.value.held!.topicId === topic.id) return event.value;
    }
    return undefined;
  }

  private async requestWith(topic: TopicState, id: SerialId): Promise<StoredMessage> {
    this.deps.journal.proveLeadFor(id);
    const { enqueued } = await this.deps.reader.byId(id);
    const message = enqueued?.topicId === topic.id ? enqueued.message : undefined;
    if (message && requestFieldsOf(message).replyByMs > 0) return message;
    if (message) {
      throw new GantryError("INVALID_ARGUMENT", `Message ${this.nameOf(id)} was not sent as a request.`, {
        hint: "Only a message that has reply_by_ms takes a reply. Give a request an idempotency key of its own.",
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
