/** Gives a paused group the progress that it had elsewhere. Doing it twice changes nothing. */
import { PresenceChange } from "../../../../gen/gantry/store/v1/records_pb.js";
import type { ImportProgressRequest } from "../../../../gen/gantry/v1/admin_pb.js";
import { deliveryOptionsOf, expiryOf } from "../../../common/model/encoding/delivery-options.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Space } from "../../log/log-store.js";
import { afterFailedAttempt, deadLetterBlocks } from "../../state/groups/retry-policy.js";
import { orderKeyOf } from "../../state/records/message-fields.js";
import type { OpenGroup } from "../definitions.js";
import { heldInit } from "../held-records.js";
import type { Needs } from "../parts.js";
import { makeRoomForMember } from "../retention/absences.js";
import type { SpaceHolders } from "../retention/space-holders.js";
import type { Memberships } from "./memberships.js";
import { offsetOutOfRange } from "./positions.js";

export async function importProgress(
  parts: Needs<"state" | "journal" | "reader" | "clock" | "logger"> & {
    memberships: Memberships;
    space: Space;
    holders: Pick<SpaceHolders, "conceal">;
  },
  { topic, group }: OpenGroup,
  { member, queue, settled, deadLetters }: ImportProgressRequest,
): Promise<void> {
  const { journal, reader, clock, logger, memberships, space, holders } = parts;
  const named = { groupId: group.id, member };
  if (!group.settings.paused) {
    throw new GantryError("INVALID_ARGUMENT", `Group ${quote(group.settings.name)} is not paused.`, {
      hint: "Pause it until all of its progress is imported.",
    });
  }
  if (member !== "" && !group.subscriptions.has(member)) {
    makeRoomForMember(parts, topic, group);
    journal.write([{ case: "presence", value: { ...named, change: PresenceChange.LEFT, timeMs: clock.wallMs() } }]);
  }
  const subscription = group.subscriptions.get(member);
  if (!subscription || !topic.ownQueues.includes(queue)) return;
  const end = Number(settled.at(-1) ?? 0);
  if (end > topic.queue(queue).committedNext) throw offsetOutOfRange(topic, queue, end);
  const reopen = (): void => memberships.dispatcherOf(subscription)?.redefined([queue]);
  for (const { attempts, error, blocking, ...letter } of deadLetters) {
    const offset = Number(letter.offset);
    const message = await reader.messageAt(topic, queue, offset);
    if (subscription.queue(queue).passed.has(offset)) continue;
    if (!message) throw offsetOutOfRange(topic, queue, offset);
    // A dead letter is a copy, so a small request could otherwise use up the room that acknowledgements need.
    if (space.spaceShortage) throw holders.conceal(space.spaceShortage, logger);
    const orderKey = orderKeyOf(message);
    const options = deliveryOptionsOf(message);
    const failed = { offset, orderKey, priority: options.priority, expiresAtMs: expiryOf(options, message.storedAtMs) };
    const last = afterFailedAttempt(group.settings, failed, undefined, { error, giveUp: true }, clock.wallMs());
    const failure = { ...last, attempts };
    const held = heldInit({ topicId: topic.id, queue, id: message, message }, message.storedAtMs);
    const blocks = blocking && deadLetterBlocks(group.settings, orderKey);
    const details = { number: group.lastDeadLetter + 1, diedAtMs: Number(letter.diedAtMs), blocks };
    journal.write([
      { case: "progress", value: { ...named, queues: [{ queue, passed: [offset, offset + 1], failures: [failure] }] } },
      { case: "deadLetter", value: { ...named, ...details, held, offset, attempts, error } },
    ]);
    reopen();
    if (journal.isCongested) await journal.committed();
  }
  if (settled.length === 0) return;
  journal.write([{ case: "progress", value: { ...named, queues: [{ queue, passed: settled.map(Number) }] } }]);
  reopen();
}
