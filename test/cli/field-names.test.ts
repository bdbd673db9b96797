import { afterAll, expect, it } from "vitest";
import { withFlagNames, withKeyNames } from "../../src/cli/field-names.js";
import { ENTRY_KEYS } from "../../src/cli/commands/definitions/definitions-file.js";
import { createProgram } from "../../src/cli/program.js";
import { connect } from "../../src/client/index.js";
import { errorFromProto, errorToProto } from "../../src/common/model/encoding/error-proto.js";
import { GantryError } from "../../src/common/model/errors.js";
import { fieldName, words } from "../../src/common/model/wording.js";
import { startServer } from "../../src/server/server.js";
import { leaves } from "../support/command-lines.js";

const server = await startServer();
const client = connect(server.address);
const { admin } = client;
afterAll(async () => {
  await client.close();
  await server.close();
});

const group = { topic: "max_attempts", name: "g" };
const { topic } = group;
await admin.createTopic({ name: topic, queues: 2 });
await admin.createGroup(group);

const commands = leaves(createProgram());
const named = (path: string) => commands.find((one) => `${one.parent!.name()} ${one.name()}` === path)!;

it.each<[string, () => Promise<unknown>, string]>([
  [
    "gantry send",
    async () => client.producer().send(topic, { orderKey: "k".repeat(256) }),
    "--order-key: 256 bytes is over the limit of 255. Shorten it.",
  ],
  [
    "gantry send",
    async () => client.producer().send(topic, { queue: 0, orderKey: "k" }),
    "A message cannot have both --queue and --order-key. Leave one of them out.",
  ],
  [
    "gantry send",
    async () => client.producer().send(topic, { ttlMs: 400 * 86_400_000 }),
    "--ttl: 34,560,000,000 ms is over the limit of 366d. Give a year at most, or leave it out.",
  ],
  [
    "gantry request",
    async () => client.request(topic, {}, { timeoutMs: 0 }),
    "--timeout must be a whole number from 1ms to 1h, but it is 0s.",
  ],
  [
    "group update",
    () => admin.updateGroup({ ...group, ackTimeoutMs: 0 }),
    "--ack-timeout: 0s is below the minimum of 1ms. Use a value from 1ms to 1d.",
  ],
  [
    "gantry find",
    () => {
      const found = admin.findMessages({ topic, orderKey: "k", since: new Date(2), until: new Date(1) });
      return found[Symbol.asyncIterator]().next();
    },
    "--until: it is before --since. Swap them, or leave one out.",
  ],
  [
    "group update",
    () => admin.updateGroup({ ...group, maxLeaseMs: 1000 }),
    "--max-lease: 1s is less than --ack-timeout, which is 30s. Raise it, or lower the acknowledgement timeout.",
  ],
  [
    "group seek",
    () => admin.seekGroup({ ...group, queue: 7, to: 0 }),
    '--queue: topic "max_attempts" has no queue 7. Its queues are 0 to 1.',
  ],
  [
    "group create",
    () => admin.createGroup({ ...group, maxAttempts: 3, ackTimeoutMs: 5000, rateLimit: 1000 }),
    'Group "g" exists with other settings: --max-attempts is 16, not 3; --ack-timeout is 30s, not 5s; ' +
      "--rate-limit is 0, not 1000. Use it as it is, choose another name, or change it with: " +
      "gantry group update g --topic max_attempts",
  ],
  [
    "topic create",
    () => admin.createTopic({ name: topic, queues: 3, retentionMs: 86_400_000 }),
    'Topic "max_attempts" exists with other settings: --queues is 2, not 3; --retention is 3d, not 1d. ' +
      "Use it as it is, choose another name, or change it with: gantry topic update max_attempts",
  ],
])("words a refusal of %j with its flags and durations", async (path, call, message) => {
  const error = GantryError.from(await call().catch((caught: unknown) => caught));
  expect(withFlagNames(error, named(path))).toBe(message);
});

it("leaves alone what only looks like a field", () => {
  const error = new GantryError("INVALID_ARGUMENT", "queue: it has no orderKey.", { hint: "In code, set ttlMs to 5." });
  expect(withFlagNames(error, named("gantry send"))).toBe(error.message);
});

it("leaves out a field that was cut from a long error on its way", () => {
  const [name, padding] = [fieldName("order_key"), "x".repeat(1010)];
  const sent = errorToProto(new GantryError("INVALID_ARGUMENT", words`${name} ${padding} ${name}.`));
  expect(withFlagNames(errorFromProto(sent), named("gantry send"))).toBe(`--order-key ${padding} ord`);
});

it("words a refusal of a definition with the file's keys", async () => {
  const error = GantryError.from(
    await admin.updateGroup({ ...group, maxLeaseMs: 1000 }).catch((caught: unknown) => caught),
  );
  expect(withKeyNames(error, ENTRY_KEYS)).toMatch(/^maxLease: 1s is less than ackTimeout, which is 30s\./);
});
