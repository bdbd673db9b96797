/** What the command and the console say of a group whose members commit offsets, one sentence to a line. */
export const BY_OFFSETS_NOTE: readonly string[] = [
  "These members are classic RocketMQ clients, which commit offsets.",
  "A first delivery stays in flight until a commit passes it, whatever the ack timeout and the max lease are.",
];
