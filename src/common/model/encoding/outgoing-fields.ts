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
] as const;
