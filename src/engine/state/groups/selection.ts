import type { Selection } from "../../../../gen/gantry/v1/group_pb.js";
import { formatMessageId, isSenderId } from "../../../common/model/ids.js";
import { senderIdOf } from "../records/message-fields.js";
import { messageFilter } from "../filter/message-filter.js";
import type { StoredMessage } from "../records/run.js";

/** What is known of a failed message without reading it. */
export interface FailureFacts {
  readonly member: string;
  readonly queue: number;
  readonly offset: number;
  readonly orderKey: string;
  readonly error: string;
}

export interface Selector {
  mayMatch(facts: FailureFacts): boolean;
  /** Absent when `mayMatch` alone decides, so that the message need not be read. */
  readonly matches: ((message: StoredMessage) => boolean) | undefined;
}

export function compileSelection(selection: Selection, shard: number): Selector {
  const { filter, member, queue, offset, orderKey, errorContains, error } = selection;
  const id = selection.id.toLowerCase();
  const passes = messageFilter(filter);
  const idOf = (message: StoredMessage): string =>
    isSenderId(id) ? senderIdOf(message) : formatMessageId({ ...message, shard });
  const matches = (message: StoredMessage): boolean => passes(message) && (id === "" || id === idOf(message));
  return {
    mayMatch: (facts: FailureFacts): boolean =>
      (member === "" || member === facts.member) &&
      (queue === undefined || queue === facts.queue) &&
      (offset === undefined || Number(offset) === facts.offset) &&
      (orderKey === "" || orderKey === facts.orderKey) &&
      (error === undefined || error === facts.error) &&
      facts.error.includes(errorContains),
    matches: id !== "" || filter ? matches : undefined,
  };
}
