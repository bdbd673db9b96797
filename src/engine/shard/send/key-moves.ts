/**
 * Moves order keys out of this shard's queues. One record does it, for each step of a rebalance: a key's messages before
 * that record are in its old queue, and all later ones go to the new.
 *
 * A delayed or half message is enqueued where it was accepted, and must still take its place in its key's order. So a key
 * that has one stays.
 */
import type { IncomingMessage } from "../../../common/model/encoding/message-scan.js";
import { hashOfKey } from "../../../common/model/messages/key-hash.js";
import { movedQueue } from "../../../common/model/messages/key-steps.js";
import { crc32 } from "../../../common/util/crc32.js";
import { orderKeyOf } from "../../state/records/message-fields.js";
import type { TopicState } from "../../state/topics.js";
import type { Needs } from "../parts.js";
import { halfIn } from "../record-hits.js";
import { listPendingTimers } from "../timers/pending-timers.js";

type Deps = Needs<"state" | "journal" | "reader" | "clock" | "logger">;

/** The topic's sends wait while its held messages are read. Past either bound, every key stays. */
const HOLD_MS_MAX = 5000;
const STAYING_KEYS_MAX = 65_536;
const TIMERS_PER_PAGE = 1000;

export function hasKeysToMove({ definition, moves }: TopicState): boolean {
  return moves.length < definition.keySteps.length;
}

/**
 * The order keys of the topic's half and delayed messages, some at a time. Undefined stands for an unreadable one. The
 * half messages come first, because a commit can turn one into a delayed message meanwhile.
 */
async function* heldKeys(deps: Deps, topic: TopicState): AsyncGenerator<(string | undefined)[]> {
  for (const undecided of [...deps.state.transactions.all()]) {
    if (undecided.topicId !== topic.id) continue;
    const half = halfIn(await deps.reader.byId(undecided));
    if (deps.state.transactions.get(undecided)) yield [half && orderKeyOf(half)];
  }
  let token = "";
  do {
    const { messages, nextPageToken } = await listPendingTimers(deps, topic, { size: TIMERS_PER_PAGE, token });
    yield messages.map(({ message }) => message!.orderKey);
    token = nextPageToken;
  } while (token !== "");
}

/** Their hashes, or undefined if they cannot all be found. */
async function findStayingKeys(deps: Deps, topic: TopicState): Promise<Set<number> | undefined> {
  const deadlineMs = deps.clock.monotonicMs() + HOLD_MS_MAX;
  const hashes = new Set<number>();
  for await (const keys of heldKeys(deps, topic)) {
    for (const key of keys) {
      if (key === undefined) return undefined;
      if (key !== "") hashes.add(hashOfKey(key));
    }
    if (hashes.size > STAYING_KEYS_MAX || deps.clock.monotonicMs() > deadlineMs) return undefined;
  }
  return hashes;
}

/** Carries out the steps that the shard has yet to. The caller keeps the topic's sends out meanwhile. */
export async function moveKeys(deps: Deps, topic: TopicState): Promise<void> {
  const { state, journal, logger } = deps;
  const held = await findStayingKeys(deps, topic).catch((caught: unknown): never => {
    throw journal.stopped ?? caught;
  });
  if (journal.stopped) throw journal.stopped;
  if (state.topics.byId.get(topic.id) !== topic) return;
  for (const step of topic.definition.keySteps.slice(topic.moves.length)) {
    const { from, to } = step;
    const ends = topic.endsBelow(from);
    const staying = [...(held ?? [])].filter((hash) => movedQueue(hash, step) >= 0);
    const allStay = !held && Object.keys(ends).length > 0;
    journal.write([{ case: "keysMoved", value: { topicId: topic.id, from, to, ends, staying, allStay } }]);
    const fields = { topic: topic.name, shard: state.shard, queues: to, staying: allStay ? "all" : staying.length };
    logger.info(fields, "Moved a topic's order keys to their new queues");
  }
}

/** The queue of a message that was sent to `message.queue`. If that is another shard's, the key may move on from there. */
export function queueAfterMoves(topic: TopicState, message: IncomingMessage, shard: number): number {
  let { queue } = message;
  if (message.orderKeyEnd <= message.orderKeyStart) return queue;
  const hash = crc32(message.bytes, message.orderKeyStart, message.orderKeyEnd);
  for (const move of topic.moves) {
    if (queue >= move.from || move.allStay || move.stayingSet.has(hash)) continue;
    queue = Math.max(queue, movedQueue(hash, move));
    if (topic.definition.queueShards[queue] !== shard) break;
  }
  return queue;
}
