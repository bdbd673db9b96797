/** Answers pulls: of a group's queue, of a queue without a group, and of the retry topic. */
import { releaseBuffer } from "../../../../common/util/buffer-pool.js";
import type { FetchedMessages, QueueReadInit } from "../../../api/consumer/offset-api.js";
import { Rejection } from "../errors.js";
import { offsetIdOf } from "../messages/hosts.js";
import { formatProperties, PROPERTY } from "../messages/properties.js";
import { RecordWriter } from "../messages/record-writer.js";
import { groupOfRetryTopic } from "../names.js";
import type { Request } from "../request.js";
import type { Answer } from "../service.js";
import { RESPONSE } from "../wire/codes.js";
import type { ClientGroup } from "./client-group.js";
import type { Clients } from "./clients.js";
import { type ConsumerContext, throughFailover } from "./context.js";
import { checkWhole, clamped, whole } from "./input.js";
import type { QueuePosition, Subscription } from "./subscription.js";

/** The bits of a pull's `sysFlag`. */
const PULL_FLAG = { commits: 1, mayWait: 2, hasFilter: 4 } as const;
/** The most that clients can be set to ask for. */
export const BATCH_MESSAGES_MAX = 1024;
const BATCH_BYTES_MAX = 1024 * 1024;
const WAIT_MS_MAX = 5000;
/** Even a pull that may not wait has to let retries be read from disk. */
const RETRY_WAIT_MS_MIN = 200;
const FAILOVER_MS = 5000;
/** Told of a move, some clients drop the queue only after 10 s, and take it up again at their next rebalance. */
const RESTART_MS = 11_000;

type Outcome = Pick<FetchedMessages, "next" | "earliest" | "end" | "isMoved">;

function answerOf(offset: number, { next, earliest, end, isMoved }: Outcome, records?: RecordWriter): Answer {
  const fields = { nextBeginOffset: next, minOffset: earliest, maxOffset: end, suggestWhichBrokerId: 0 };
  const body = records?.finish();
  if (body) return { fields, body, sent: () => releaseBuffer(body) };
  const code = isMoved ? RESPONSE.pullOffsetMoved : next > offset ? RESPONSE.pullAgain : RESPONSE.pullNothingNew;
  return { code, fields };
}

/** Remembers which offsets the client has been told to abandon, so that its late commits of them are ignored. */
function noteMove(position: QueuePosition, offset: number, fetched: FetchedMessages): FetchedMessages {
  const { abandoned } = position;
  const { isMoved, next } = fetched;
  if (isMoved) position.abandoned = { from: next, through: Math.max(offset, abandoned?.through ?? 0) };
  else if (abandoned) abandoned.from = Math.max(abandoned.from, next);
  return fetched;
}

export class Pulls {
  constructor(
    private readonly context: ConsumerContext,
    private readonly clients: Clients,
  ) {}

  async pull(request: Request): Promise<Answer> {
    const group = this.clients.group(request);
    const topic = request.text("topic");
    const flags = request.integer("sysFlag", 0);
    const commit =
      flags & PULL_FLAG.commits ? checkWhole("commitOffset", Math.max(0, request.integer("commitOffset"))) : 0;
    const read: QueueReadInit = {
      queue: whole(request, "queueId"),
      offset: whole(request, "queueOffset"),
      maxMessages: clamped(request, "maxMsgNums", 1, BATCH_MESSAGES_MAX, 32),
      maxBytes: clamped(request, "maxMsgBytes", 1, BATCH_BYTES_MAX),
      waitMs: flags & PULL_FLAG.mayWait ? clamped(request, "suspendTimeoutMillis", 0, WAIT_MS_MAX) : 0,
      member: group.memberId,
    };
    if (groupOfRetryTopic(topic) !== undefined) return this.pullRetries(request, group, read, commit);
    let subscription: Subscription | undefined;
    try {
      const known = (subscription = group.subscription(request, topic));
      if (flags & PULL_FLAG.hasFilter)
        known.setFilter(request.fields.expressionType ?? "TAG", request.fields.subscription ?? "");
      known.seemsPush = flags & PULL_FLAG.commits ? true : flags & PULL_FLAG.hasFilter ? false : known.seemsPush;
      const fetched = await throughFailover(this.context, FAILOVER_MS, () =>
        this.fetch(request, group, known, read, commit),
      );
      if (fetched.isMoved) group.rebalanceAfter(RESTART_MS);
      return this.deliver(request, read, fetched);
    } catch (caught) {
      group.receiveFailed(topic, subscription, caught);
      throw caught;
    }
  }

  private async fetch(
    { principal }: Request,
    { description }: ClientGroup,
    subscription: Subscription,
    read: QueueReadInit,
    commit: number,
  ): Promise<FetchedMessages> {
    const { offsets } = this.context.api;
    const { name, filter, isDeclared, usesOffsets, seemsPush } = subscription;
    const { queue, offset } = read;
    if (!subscription.isJoined || subscription.isPopping) {
      // Before its first heartbeat, a push consumer that commits nothing may be a broadcast one.
      const mayShare = description ? !description.isBroadcast : seemsPush !== undefined || usesOffsets;
      // A tool that only reads must not leave a group behind, which would hold back retention.
      const createsGroup = filter !== undefined && (isDeclared || usesOffsets);
      if (!mayShare || !(createsGroup || subscription.groupExists(principal))) {
        if (filter) return offsets.read(principal, name.topic, read, filter);
        throw new Rejection(
          RESPONSE.noSubscription,
          "The subscription is not known before the client's next heartbeat.",
        );
      }
      subscription.start.pulled(queue, offset);
      subscription.setPopping(false);
      await subscription.join(principal);
    }
    const position = subscription.position(queue);
    if (position.isStale) {
      const next = (position.committed = await offsets.startOf(principal, name, queue));
      position.isStale = false;
      if (next !== offset)
        return noteMove(position, offset, { shard: 0, runs: [], next, earliest: next, end: next, isMoved: true });
    }
    position.firstPull ??= offset;
    const isPush = description?.isPush ?? seemsPush === true;
    return noteMove(position, offset, await offsets.fetch(principal, name, read, Math.min(commit, offset), isPush));
  }

  private deliver({ peer, fields }: Request, { queue, offset }: QueueReadInit, fetched: FetchedMessages): Answer {
    const { shard, runs } = fetched;
    if (runs.length === 0) return answerOf(offset, fetched);
    // The pulls of a client that does not read must not pile up as responses.
    if (!peer.hasRoom()) return answerOf(offset, { ...fetched, next: offset });
    const writer = new RecordWriter(peer.storeHost);
    writer.addRuns(shard, queue, runs, { topic: fields.topic!, namesOriginal: true });
    for (const { messages } of runs) releaseBuffer(messages);
    return answerOf(offset, fetched, writer);
  }

  private async pullRetries(
    { principal, peer }: Request,
    { retries }: ClientGroup,
    { offset, maxMessages, waitMs }: QueueReadInit,
    commit: number,
  ): Promise<Answer> {
    void retries.commit(principal, commit);
    const batch = await retries.pull(principal, offset, maxMessages, Math.max(waitMs, RETRY_WAIT_MS_MIN));
    const next = offset + (batch?.messages.length ?? 0);
    const outcome = { next, earliest: 0, end: next, isMoved: false };
    if (!batch || !peer.hasRoom()) return answerOf(offset, { ...outcome, next: offset });
    const topic = batch.subscription.clientTopic;
    const writer = new RecordWriter(peer.storeHost);
    for (const [index, message] of batch.messages.entries()) {
      const properties = formatProperties([
        [PROPERTY.retryTopic, topic],
        [PROPERTY.firstOffsetId, offsetIdOf(peer.storeHost, message.queue, Number(message.offset))],
      ]);
      writer.add(message, { topic, queueOffset: offset + index, properties, namesOriginal: true });
    }
    return answerOf(offset, outcome, writer);
  }
}
