import type { Filter } from "../../../../gen/gantry/v1/message_pb.js";
import { compileFilter } from "./compile-filter.js";
import { MessageFields } from "../records/message-fields.js";
import type { MessageBytes } from "../records/run.js";

export type MessageFilter = (message: MessageBytes) => boolean;

/** The filter of a group that has none. A caller that finds it need not look at single messages. */
export const passAll: MessageFilter = () => true;

export function messageFilter(filter: Filter | undefined): MessageFilter {
  const passes = compileFilter(filter);
  return passes ? (message: MessageBytes): boolean => passes(new MessageFields(message)) : passAll;
}
