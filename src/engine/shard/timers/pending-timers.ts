/** Finds a topic's pending delayed messages: all of them, or those with a lookup key. */
import { create } from "@bufbuild/protobuf";
import type { Delayed } from "../../../../gen/gantry/store/v1/records_pb.js";
import {
  type FindMessagesRequest,
  FindMessagesRequestSchema,
  type FindMessagesResponse,
  FindMessagesResponseSchema,
  FoundMessageSchema,
  MessageState,
} from "../../../../gen/gantry/v1/admin_pb.js";
import { lookupKeysOf } from "../../state/records/message-fields.js";
import { heldMessage } from "../../state/records/records.js";
import { terms } from "../../state/records/terms.js";
import { SHARED } from "../../state/timers.js";
import type { TopicState } from "../../state/topics.js";
import type { Page } from "../../../common/model/shard-api.js";
import { pendingTimerIn, rankAfter } from "../record-hits.js";
import { formatToken, PageBudget, parseToken } from "../queries/page-token.js";
import type { Needs } from "../parts.js";
import { OVERHEAD_BYTES_MAX, toReceivedMessage } from "../delivery/received-messages.js";

/** A wheel may be shared, or full of cancelled timers, so a page ends after this many reads, full or not. */
const READS_PER_PAGE = 16;

/**
 * Offers `take` one page of timers, each wheel in due order, until it declines one. Returns the next page's token,
 * which is a wheel and a rank.
 */
export async function walkPendingTimers(
  { state, reader }: Needs<"state" | "reader">,
  topic: TopicState,
  { lookupKey, token }: { lookupKey: string | undefined; token: string },
  take: (timer: Delayed) => boolean,
): Promise<string> {
  const [firstWheel, major, minor] = parseToken(token, 3) as [number, number, number];
  if (state.timers.pending(topic.id) === 0) return "";
  let reads = 0;
  for (const { cursor, owner } of state.timers.wheelsOf(topic.id)) {
    const { wheel } = cursor;
    if (wheel < firstWheel) continue;
    // The timers of format version 1 are not indexed by key.
    const term = lookupKey === undefined || owner === SHARED ? terms.timer(wheel) : terms.timerKey(topic.id, lookupKey);
    const resumes = wheel === firstWheel && state.timers.isAhead({ wheel, dueAtMs: major, number: minor });
    let from = resumes ? { major, minor } : rankAfter({ major: cursor.dueAtMs, minor: cursor.number });
    for (;;) {
      if (reads++ === READS_PER_PAGE) return formatToken(wheel, from.major, from.minor);
      const hits = await reader.search({ term, from, limit: 256, bytesMax: 1024 * 1024 });
      for (const hit of hits) {
        const timer = pendingTimerIn(hit);
        if (timer?.held!.topicId !== topic.id || timer.slot!.wheel !== wheel) continue;
        if (lookupKey !== undefined && !lookupKeysOf(heldMessage(timer.held)).includes(lookupKey)) continue;
        if (!take(timer)) return formatToken(wheel, hit.major, hit.minor);
      }
      if (hits.at(-1)?.isLast ?? true) break;
      from = rankAfter(hits.at(-1)!);
    }
  }
  return "";
}

/** One page of timers: those of a lookup by key, or else all. */
export async function listPendingTimers(
  deps: Needs<"state" | "reader">,
  topic: TopicState,
  { size, token }: Page,
  { by, sinceMs, untilMs }: FindMessagesRequest = create(FindMessagesRequestSchema),
  budget: PageBudget = new PageBudget(size),
): Promise<FindMessagesResponse> {
  const response = create(FindMessagesResponseSchema);
  const lookupKey = by.case === "lookupKey" ? by.value : undefined;
  const isInTime = (atMs: number): boolean => atMs >= sinceMs && (untilMs === 0n || atMs < untilMs);
  response.nextPageToken = await walkPendingTimers(deps, topic, { lookupKey, token }, ({ held, slot }) => {
    if (lookupKey !== undefined && !isInTime(held!.storedAtMs)) return true;
    const stored = heldMessage(held!);
    if (!budget.take(stored.end - stored.start + OVERHEAD_BYTES_MAX)) return false;
    const message = toReceivedMessage(deps.state.shard, stored);
    const dueAtMs = BigInt(slot!.dueAtMs);
    response.messages.push(create(FoundMessageSchema, { message, state: MessageState.DELAYED, dueAtMs }));
    return true;
  });
  return response;
}
