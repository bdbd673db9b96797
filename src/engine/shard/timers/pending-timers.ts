import { create } from "@bufbuild/protobuf";
import {
  type FindMessagesResponse,
  FindMessagesResponseSchema,
  FoundMessageSchema,
  MessageState,
} from "../../../../gen/gantry/v1/admin_pb.js";
import { heldMessage } from "../../state/records/records.js";
import { terms } from "../../state/records/terms.js";
import type { TopicState } from "../../state/topics.js";
import type { Page } from "../../../common/model/shard-api.js";
import { pendingTimerIn, rankAfter } from "../record-finder.js";
import { formatToken, PageBudget, parseToken } from "../queries/page-token.js";
import type { Needs } from "../parts.js";
import { OVERHEAD_BYTES_MAX, toReceivedMessage } from "../delivery/received-messages.js";

/** A wheel may be shared, or full of cancelled timers, so a page ends after this many reads, full or not. */
const READS_PER_PAGE = 16;

/** One page of a topic's delayed messages, each wheel in due order. Its token is a wheel and a rank. */
export async function listPendingTimers(
  { state, reader }: Needs<"state" | "reader">,
  topic: TopicState,
  page: Page,
): Promise<FindMessagesResponse> {
  const [firstWheel, major, minor] = parseToken(page.token, 3) as [number, number, number];
  const response = create(FindMessagesResponseSchema);
  const endAt = (...place: number[]): FindMessagesResponse =>
    Object.assign(response, { nextPageToken: formatToken(...place) });
  const budget = new PageBudget(page.size);
  if (state.timers.pending(topic.id) === 0) return response;
  let reads = 0;
  for (const { cursor } of state.timers.wheelsOf(topic.id)) {
    const { wheel } = cursor;
    if (wheel < firstWheel) continue;
    const resumes = wheel === firstWheel && state.timers.isAhead({ wheel, dueAtMs: major, number: minor });
    let from = resumes ? { major, minor } : rankAfter({ major: cursor.dueAtMs, minor: cursor.number });
    for (;;) {
      if (reads++ === READS_PER_PAGE) return endAt(wheel, from.major, from.minor);
      const hits = await reader.search({ term: terms.timer(wheel), from, limit: 256, bytesMax: 1024 * 1024 });
      if (hits.length === 0) break;
      for (const hit of hits) {
        const held = pendingTimerIn(hit)?.held;
        if (held?.topicId !== topic.id) continue;
        const stored = heldMessage(held);
        if (!budget.take(stored.end - stored.start + OVERHEAD_BYTES_MAX)) return endAt(wheel, hit.major, hit.minor);
        const message = toReceivedMessage(state.shard, stored);
        response.messages.push(
          create(FoundMessageSchema, { message, state: MessageState.DELAYED, dueAtMs: BigInt(hit.major) }),
        );
      }
      from = rankAfter(hits.at(-1)!);
    }
  }
  return response;
}
