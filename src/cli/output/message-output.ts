// The forms in which messages are printed.
import { isUtf8 } from "node:buffer";
import type { Message, PendingMessage } from "../../client/index.js";
import { asBuffer } from "../../common/model/encoding/wire.js";
import { printable } from "../../common/util/printable.js";
import { printableBytes, shorten } from "./text.js";

const NEWLINE = Buffer.from("\n");

export function bodyJson(bytes: Uint8Array): { body: string } | { bodyBase64: string } {
  const body = asBuffer(bytes);
  return isUtf8(body) ? { body: body.toString() } : { bodyBase64: body.toString("base64") };
}

/** The SDK's field names. `send --format jsonl` reads this back. */
export function messageJson(message: (Message | PendingMessage) & { attempt?: number }): Record<string, unknown> {
  return {
    id: message.id,
    topic: message.topic,
    queue: message.queue,
    offset: message.offset,
    storedAt: message.storedAt.toISOString(),
    attempt: message.attempt,
    ...bodyJson(message.body),
    tag: message.tag,
    orderKey: message.orderKey,
    lookupKeys: message.lookupKeys,
    properties: message.properties,
    idempotencyKey: message.idempotencyKey,
    delayMs: message.delayMs,
    deliverAt: message.deliverAt,
    priority: message.priority || undefined,
    ttlMs: message.ttlMs,
    replyBy: message.replyBy,
  };
}

/** The start of a body, for a table or a summary. */
export function previewBody(body: Uint8Array, charactersMax: number): string {
  // Cut only after deciding that it is text: a cut may fall inside a character.
  const head = asBuffer(body).subarray(0, (charactersMax + 1) * 4);
  return shorten(isUtf8(body) ? printable(head.toString()) : printableBytes(head), charactersMax);
}

export interface MessageFormat {
  json?: boolean;
  /** No line end after a body. */
  raw?: boolean;
}

/** What `consume` prints for some messages. A pipe or a file gets each body's exact bytes; a terminal never does. */
export function formatMessages(messages: readonly Message[], format: MessageFormat): string | Buffer {
  const terminal = process.stdout.isTTY;
  if (format.json) {
    const lines = messages.map((message) => JSON.stringify(messageJson(message)));
    return `${(terminal ? lines.map(printable) : lines).join("\n")}\n`;
  }
  if (terminal) return messages.map(({ body }) => `${printableBytes(body)}\n`).join("");
  const parts: Uint8Array[] = [];
  for (const { body } of messages) {
    parts.push(body);
    if (!format.raw) parts.push(NEWLINE);
  }
  return Buffer.concat(parts);
}
