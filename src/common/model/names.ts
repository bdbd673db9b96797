import { GantryError, quote } from "./errors.js";
import { LIMITS } from "./limits.js";
import { fieldName, words } from "./wording.js";

export type NameKind = "topic" | "group" | "member" | "broker" | "transaction group" | "producer" | "principal";

export function isName(name: string): boolean {
  return name.length <= LIMITS.nameCharacters && /^[A-Za-z0-9_][A-Za-z0-9._-]*$/.test(name);
}

/** Throws unless `name` can name a thing of this kind. Letter case matters. */
export function checkName(kind: NameKind, name: string): void {
  if (isName(name)) return;
  const reason = name === "" ? `The ${kind} name is missing.` : `${quote(name)} is not a valid ${kind} name.`;
  throw new GantryError("INVALID_ARGUMENT", reason, {
    hint: `Use 1 to ${LIMITS.nameCharacters} letters, digits, ".", "_" or "-", and do not start with "." or "-".`,
    field: kind,
  });
}

export function topicNotFound(topic: string): GantryError {
  return new GantryError("TOPIC_NOT_FOUND", `Topic ${quote(topic)} does not exist.`, {
    hint: `Create it with: gantry topic create ${topic}`,
  });
}

export function groupNotFound(topic: string, group: string): GantryError {
  return new GantryError("GROUP_NOT_FOUND", `Topic ${quote(topic)} has no group ${quote(group)}.`, {
    hint: `Create it with: gantry group create ${group} --topic ${topic}`,
  });
}

/** `field` is the request's field that named the queue. */
export function noSuchQueue(topic: string, queue: number, queueCount: number, field?: string): GantryError {
  const subject = field === undefined ? "Topic" : words`${fieldName(field)}: topic`;
  const reason = words`${subject} ${quote(topic)} has no queue ${String(queue)}.`;
  const hint = queueCount === 1 ? "Its only queue is 0." : `Its queues are 0 to ${queueCount - 1}.`;
  return new GantryError("INVALID_ARGUMENT", reason, { hint, field });
}

export function memberConnected(member: string): GantryError {
  return new GantryError("MEMBER_CONNECTED", `Member ${quote(member)} is connected.`, {
    hint: "Stop its consumer, and then delete it.",
  });
}
