/** The JSON bodies of administrative answers. */
import { GantryError } from "../../../../common/model/errors.js";
import { BROKER_NAME } from "../names.js";
import type { Answer } from "../service.js";

/** Clients close the connection at a frame of 16 MiB. */
const BODY_BYTES_MAX = 15 * 1024 * 1024;

export interface QueueRow {
  /** As the client names it. */
  readonly topic: string;
  readonly queue: number;
  readonly value: unknown;
}

function textAnswer(text: string): Answer {
  const body = Buffer.from(text);
  if (body.length <= BODY_BYTES_MAX) return { body };
  throw new GantryError("INVALID_ARGUMENT", "The answer is larger than RocketMQ's clients accept.", {
    hint: "Name a topic, or use the gantry command.",
  });
}

export function jsonAnswer(value: unknown): Answer {
  return textAnswer(JSON.stringify(value));
}

/** The keys of `offsetTable` are objects. That is not JSON, but it is the only form that the Java clients read. */
export function offsetTableAnswer(rows: readonly QueueRow[]): Answer {
  const entries = rows.map(({ topic, queue, value }: QueueRow): string => {
    return `${JSON.stringify({ brokerName: BROKER_NAME, queueId: queue, topic })}:${JSON.stringify(value)}`;
  });
  return textAnswer(`{"offsetTable":{${entries.join(",")}}}`);
}
