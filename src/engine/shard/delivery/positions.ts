/** Turns a position (an edge, a time or offsets) into an offset for each queue, and explains offsets that are missing. */
import { Edge, type Position } from "../../../../gen/gantry/v1/message_pb.js";
import { JumpCause } from "../../../../gen/gantry/v1/topic_pb.js";
import { JUMP_CAUSES, type Stretch } from "../../state/jumps.js";
import type { TopicState } from "../../state/topics.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { RecordFinder } from "../record-finder.js";

export function offsetOutOfRange(topic: TopicState, queue: number, offset: number): GantryError {
  const { earliest, next } = topic.queue(queue);
  const place = `Offset ${offset} of queue ${queue} in topic ${quote(topic.name)}`;
  return offset < earliest
    ? new GantryError("OFFSET_OUT_OF_RANGE", `${place} has been removed: the earliest is ${earliest}.`, {
        hint: "Start from that offset, or from the earliest message.",
      })
    : new GantryError("OFFSET_OUT_OF_RANGE", `${place} is past the end: the next message takes offset ${next}.`, {
        hint: "Use that offset or a lower one.",
      });
}

/** Why a stretch of offsets that retention has not removed holds no message. */
export function lostOffsets(topic: TopicState, queue: number, { start, end, jump }: Stretch): GantryError {
  const place = `${end - start === 1 ? `Offset ${start}` : `Offsets ${start} to ${end - 1}`} of queue ${queue} in topic ${quote(topic.name)}`;
  const hint = "To list the damage, run: gantry verify";
  if (!jump) return new GantryError("DATA_DAMAGED", `${place} cannot be read: there is damage on disk.`, { hint });
  const reason = `${place} ${end - start === 1 ? "was" : "were"} skipped after ${JUMP_CAUSES[jump.cause]}: messages sent before that may be lost.`;
  return jump.cause === JumpCause.DAMAGE
    ? new GantryError("DATA_DAMAGED", reason, { hint })
    : new GantryError("OFFSETS_JUMPED", reason, { hint: `The queue goes on at offset ${jump.end}.` });
}

/** The topic's queues on this shard that are among `chosen`, or all of them if it is empty. */
export function ownQueues(topic: TopicState, chosen: readonly number[]): readonly number[] {
  const wanted = new Set(chosen);
  return wanted.size === 0 ? topic.ownQueues : topic.ownQueues.filter((queue) => wanted.has(queue));
}

/** The offset of a position in each queue. No position means the earliest. Given offsets come back as they are. */
export async function resolvePosition(
  reader: RecordFinder,
  topic: TopicState,
  queues: readonly number[],
  position: Position | undefined,
): Promise<Map<number, number>> {
  const place = position?.place;
  const offsets = new Map<number, number>();
  for (const queue of queues) {
    const { earliest, committedNext } = topic.queue(queue);
    if (place?.case === "timeMs") offsets.set(queue, await reader.offsetAt(topic, queue, Number(place.value)));
    else if (place?.case !== "offsets")
      offsets.set(queue, Math.max(earliest, place?.value === Edge.LATEST ? committedNext : 0));
    else if (place.value.queues[queue] !== undefined) offsets.set(queue, Number(place.value.queues[queue]));
  }
  return offsets;
}

export function checkOffsets(topic: TopicState, offsets: ReadonlyMap<number, number>): void {
  for (const [queue, offset] of offsets) {
    const { earliest, next } = topic.queue(queue);
    if (offset < earliest || offset > next) throw offsetOutOfRange(topic, queue, offset);
  }
}
