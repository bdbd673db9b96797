/** A message as a producer sends it. Every field is optional, and comes back byte for byte. */
export interface OutgoingMessage {
  /** At most 4,000,000 bytes. A string is sent as UTF-8. It is copied at the call, so a buffer may be reused at once. */
  body?: string | Uint8Array;
  /** One label that groups can filter on. */
  tag?: string;
  /** Messages with the same order key go to the same queue, and are stored and processed in sequence. */
  orderKey?: string;
  /** Keys to find the message by later, such as an invoice number. */
  lookupKeys?: readonly string[];
  /** Headers. SQL filters can test them. */
  properties?: Readonly<Record<string, string>>;
  /** Holds the message back for this long, by the broker's clock. At most a year. */
  delayMs?: number;
  /** Holds the message back until this time. Not together with `delayMs`. */
  deliverAt?: Date;
  /** A second send with this key and order key inside the topic's window stores nothing, and gets the first receipt. */
  idempotencyKey?: string;
  /** Picks the queue by hand. Not together with `orderKey` or `idempotencyKey`, which pick it themselves. */
  queue?: number;
  /** From 0, the default, to 9. Groups get higher priorities first, but never out of order within an order key. */
  priority?: number;
  /**
   * The message expires, and is no longer delivered, this long after it became visible: at the send, when its delay
   * ended, or at its commit. At most a year.
   */
  ttlMs?: number;
}

/** What a sender may set beside a message's body, by the names that the SDK and JSON lines share. */
export const OUTGOING_FIELDS = [
  "tag",
  "orderKey",
  "lookupKeys",
  "properties",
  "delayMs",
  "deliverAt",
  "idempotencyKey",
  "queue",
  "priority",
  "ttlMs",
] as const;
