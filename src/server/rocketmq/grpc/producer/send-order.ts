/** Divides one SendMessage request so that a message is never stored behind a failed one of its message group. */
import { type Message, MessageType } from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { GantryError } from "../../../../common/model/errors.js";
import { LIMITS } from "../../../../common/model/limits.js";
import type { IncomingMessage } from "../../../../common/model/encoding/message-scan.js";
import { BATCH_MESSAGES_MAX } from "../../../api/producer/send-batcher.js";
import type { Refusal } from "../status.js";

export interface Outgoing {
  /** The message's index in the request. */
  readonly place: number;
  readonly message: Message;
  /** Gantry's name for the topic. Empty if the topic is refused. */
  readonly topic: string;
  /** The message, or why it is refused. */
  readonly incoming: IncomingMessage | GantryError | Refusal;
}

/** Messages that go to the shard in one batch. A refused or transactional one is alone. */
export type Part = Outgoing[];

function sizeOf({ incoming }: Outgoing): number {
  return incoming instanceof Error ? 0 : incoming.end - incoming.start;
}

function isPlain({ message, incoming }: Outgoing): boolean {
  return !(incoming instanceof Error) && message.systemProperties!.messageType !== MessageType.TRANSACTION;
}

/** A sequence's parts are stored one after another. A message without a group is a sequence by itself. */
export function sequencesOf(all: readonly Outgoing[]): Part[][] {
  if (all.length === 1) return [[[all[0]!]]];
  const sequences = new Map<string | number, { parts: Part[]; lastBytes: number }>();
  for (const one of all) {
    const group = one.message.systemProperties?.messageGroup;
    const key = group ? JSON.stringify([one.topic, group]) : one.place;
    const sequence = sequences.get(key) ?? { parts: [], lastBytes: 0 };
    sequences.set(key, sequence);
    const last = sequence.parts.at(-1);
    sequence.lastBytes += sizeOf(one);
    const fits = last && last.length < BATCH_MESSAGES_MAX && sequence.lastBytes <= LIMITS.requestBytes;
    if (fits && isPlain(last[0]!) && isPlain(one)) last.push(one);
    else {
      sequence.parts.push([one]);
      sequence.lastBytes = sizeOf(one);
    }
  }
  return [...sequences.values()].map(({ parts }) => parts);
}
