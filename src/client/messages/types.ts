import type { OutgoingMessage } from "../../common/model/messages/outgoing-message.js";
import type { StandardSchema } from "./standard-schema.js";

export type { SchemaIssue, StandardSchema } from "./standard-schema.js";
export type { OutgoingMessage } from "../../common/model/messages/outgoing-message.js";

/** A stored message. A text field that the producer left out or left empty is `undefined`. */
export interface Message {
  /** Opaque, and the same on every delivery. */
  readonly id: string;
  readonly topic: string;
  readonly queue: number;
  /** Counts the queue's messages from 0. */
  readonly offset: number;
  /** When it took its offset. */
  readonly storedAt: Date;
  /** A view of the response that brought it. Copy it if you keep it for long, so that the rest can be freed. */
  readonly body: Uint8Array;
  readonly tag: string | undefined;
  readonly orderKey: string | undefined;
  readonly lookupKeys: string[];
  readonly properties: Record<string, string>;
  readonly idempotencyKey: string | undefined;
  /** The delay that the producer asked for. */
  readonly delayMs: number | undefined;
  /** The delivery time that the producer asked for. */
  readonly deliverAt: Date | undefined;
  /** From 0 to 9. */
  readonly priority: number;
  /** It expires this long after `storedAt`. */
  readonly ttlMs: number | undefined;
  /** Only a request has it: until when its sender waits for a reply. */
  readonly replyBy?: Date;
  /** The body as UTF-8 text. */
  text(): string;
  /** The body parsed as JSON. */
  json<T = unknown>(): T;
  /**
   * The body parsed as JSON and checked by a Standard Schema, such as zod's. Await it if the schema is async. Throws an
   * `InvalidBodyError`, which makes the message a dead letter at once if it leaves the handler.
   */
  json<T>(schema: StandardSchema<T>): T;
}

/** A half message or a pending delayed one. It has no offset yet, and `storedAt` is when it was accepted. */
export interface PendingMessage extends Omit<Message, "offset"> {
  readonly offset: undefined;
}

/** A message handed to a member of a group. */
export interface Delivery extends Message {
  /** Counts from 1. */
  readonly attempt: number;
  /** Aborts when the lease is lost: the message may be running elsewhere, and this attempt's result is ignored. */
  readonly signal: AbortSignal;
  /**
   * Sends a message with this one's acknowledgement: it is stored if, and only if, this attempt is acknowledged. It
   * throws at once for an invalid message. If the broker refuses the topic, the attempt fails with that error.
   */
  emit(this: void, topic: string, message: OutgoingMessage): void;
  /**
   * Answers a request. There is no need to await it: the message is acknowledged only once the reply is stored, and
   * fails if that does. The first reply stands. Resolves `false`, and stores nothing, if the message is no request or
   * has been removed.
   */
  reply(this: void, message: OutgoingMessage): Promise<boolean>;
}

/** An offset by queue number, such as `{ 0: 120, 3: 77 }`. */
export type QueueOffsets = Record<number, number>;

/**
 * A place in each queue of a topic: the oldest message kept, just after the newest, the first message stored at or
 * after a time, or an offset for each queue named.
 */
export type Position = "earliest" | "latest" | Date | Readonly<QueueOffsets>;

/** Chooses messages. With both parts set, a message must pass both. */
export interface MessageFilter {
  /** Passes a message with any of these tags. */
  tags?: readonly string[];
  /** An SQL-92 condition over properties, `TAGS` and `ORDER_KEY`, such as `region = 'eu' AND amount > 100`. */
  filter?: string;
}

/** Bounds one call. */
export interface CallOptions {
  /** How long to keep trying. Default: the client's `timeoutMs`, 30 s. */
  timeoutMs?: number;
  /** Ends the wait with `CANCELLED`. The error's `outcomeUnknown` says whether a write may have happened. */
  signal?: AbortSignal;
}

/** Bounds a graceful stop. */
export interface CloseOptions {
  /** How long to wait for work in progress. Default 10 s. */
  timeoutMs?: number;
}
