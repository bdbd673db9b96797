/** What a seek would do. The lowest unsettled offset does not tell: a group goes on past a blocked key. */
import { create } from "@bufbuild/protobuf";
import { FailureState, type ParkedKey } from "../../../../gen/gantry/store/v1/records_pb.js";
import { type QueueMove, QueueMoveSchema } from "../../../../gen/gantry/v1/admin_pb.js";
import { Edge, type Position } from "../../../../gen/gantry/v1/message_pb.js";
import type { Subscription } from "../../state/groups/groups.js";
import { isSequenced, isUntried } from "../../state/groups/retry-policy.js";
import { messagesBetween } from "../../state/jumps.js";
import type { TopicState } from "../../state/topics.js";
import type { OpenGroup } from "../definitions.js";
import { checkOffsets, ownQueues, resolvePosition } from "../delivery/positions.js";
import type { Needs } from "../parts.js";
import type { RecordFinder } from "../record-finder.js";

/** How many reads of the log one preview may cost. */
const READS_MAX = 1024;

interface Effect {
  replayed: number;
  skipped: number;
  unblocked: number;
  approximate: boolean;
}

class SeekPreview {
  private readsLeft: number = READS_MAX;

  constructor(
    private readonly reader: RecordFinder,
    private readonly topic: TopicState,
  ) {}

  /** A seek to before the queue's earliest offset keeps the messages that are held there, and what blocks them. */
  async keptBelow(queue: number, { place }: Position): Promise<number> {
    const { heldFrom, earliest } = this.topic.queue(queue);
    if (heldFrom === earliest || place.case === "offsets" || place.value === Edge.LATEST) return 0;
    if (place.case !== "timeMs") return earliest;
    return (await this.reader.offsetAt(this.topic, queue, Number(place.value), "heldFrom")) < earliest ? earliest : 0;
  }

  async add(effect: Effect, subscription: Subscription, queue: number, target: number, kept: number): Promise<void> {
    const progress = subscription.queue(queue);
    const { next, jumps } = this.topic.queue(queue);
    const earlierJumps = jumps.filter(({ end }) => end <= target);
    const unpassedBelow = progress.unpassedBelow(target, earlierJumps);
    effect.skipped += unpassedBelow;
    effect.replayed += messagesBetween(jumps, target, next) - (progress.unpassedBelow(next, jumps) - unpassedBelow);
    for (const failure of progress.failures.values()) {
      const { offset, state, orderKey } = failure;
      if (offset < kept) continue;
      if (!isUntried(failure) && isSequenced(subscription.group.settings, orderKey)) effect.unblocked++;
      if (state === FailureState.DEAD) continue;
      if (offset < target) effect.skipped++;
      else effect.replayed--;
    }
    const spilledBelow = (end: number): number => progress.spilled.countBelow(Math.max(end, kept));
    effect.skipped += spilledBelow(target) - spilledBelow(0);
    effect.replayed -= spilledBelow(Infinity) - spilledBelow(target);
    for (const parked of [...progress.parked.values()]) {
      const below = await this.parkedBelow(queue, parked, target);
      effect.approximate ||= below === undefined;
      if (kept === 0) effect.skipped += below ?? parked.count;
      effect.replayed -= parked.count - (below ?? parked.count);
    }
  }

  /** Undefined once the reads have run out. */
  private async parkedBelow(queue: number, parked: ParkedKey, until: number): Promise<number | undefined> {
    if (parked.through < until) return parked.count;
    let count = 0;
    for (let { from } = parked; from < until;) {
      if (this.readsLeft-- <= 0) return undefined;
      const read = await this.reader.messagesOfKey(this.topic, queue, parked.key, { from, until, limit: Infinity });
      count += read.messages.length;
      from = read.next;
    }
    return Math.min(count, parked.count);
  }
}

export async function previewSeek(
  { reader }: Needs<"reader">,
  { topic, group }: OpenGroup,
  to: Position,
  queues: readonly number[],
): Promise<QueueMove[]> {
  const targets = await resolvePosition(reader, topic, ownQueues(topic, queues), to);
  if (to.place.case === "offsets") checkOffsets(topic, targets);
  const subscriptions = [...group.subscriptions.values()];
  const preview = new SeekPreview(reader, topic);
  // Only reading every message would tell how many of them pass a filter.
  const { tags = [], sql = "" } = group.settings.filter ?? {};
  const isFiltered = tags.length > 0 || sql !== "";
  const moves: QueueMove[] = [];
  for (const [queue, target] of targets) {
    const lowest = subscriptions.map((subscription) => subscription.queue(queue).lowestUnsettled);
    const from = lowest.length > 0 ? Math.min(...lowest) : (group.starts[queue] ?? 0);
    const kept = await preview.keptBelow(queue, to);
    const effect = { replayed: 0, skipped: 0, unblocked: 0, approximate: isFiltered };
    for (const subscription of subscriptions) await preview.add(effect, subscription, queue, target, kept);
    const { replayed, skipped, unblocked, approximate } = effect;
    moves.push(
      create(QueueMoveSchema, {
        queue,
        fromOffset: BigInt(from),
        toOffset: BigInt(target),
        effect: {
          replayed: BigInt(Math.max(0, replayed)),
          skipped: BigInt(Math.max(0, skipped)),
          unblocked: BigInt(unblocked),
          approximate,
        },
      }),
    );
  }
  return moves;
}
