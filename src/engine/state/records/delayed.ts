/** A `delayed` record holds one timer, or several that differ only in their messages, serials and numbers. */
import type { Delayed } from "../../../../gen/gantry/store/v1/records_pb.js";

const NO_MESSAGES: Uint8Array[] = [];

/** One of the record's timers, counted from 0, as if it had a record of its own. */
export function timerAt(delayed: Delayed, index: number): Delayed {
  const { following, hasOwnWheel } = delayed;
  if (following.length === 0) return delayed;
  const held = delayed.held!;
  const { topicId, queue, storedAtMs } = held;
  const id = { $typeName: held.id!.$typeName, epoch: held.id!.epoch, serial: held.id!.serial + index };
  const message = index === 0 ? held.message : following[index - 1]!;
  const { $typeName, wheel, dueAtMs, number } = delayed.slot!;
  return {
    $typeName: delayed.$typeName,
    held: { $typeName: held.$typeName, topicId, queue, id, storedAtMs, message },
    slot: { $typeName, wheel, dueAtMs, number: number + index },
    hasOwnWheel,
    following: NO_MESSAGES,
  };
}

export function timersIn(delayed: Delayed): Delayed[] {
  const timers: Delayed[] = [];
  for (let index = 0; index <= delayed.following.length; index++) timers.push(timerAt(delayed, index));
  return timers;
}
