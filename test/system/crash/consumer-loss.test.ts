import { readFileSync, writeFileSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { expect, it, onTestFinished } from "vitest";
import type { GroupSettings } from "../../../src/client/index.js";
import { check, type Lease, type SeenMessage } from "../../support/checker.js";
import { makeTemporaryDirectory, RunningProcess, ServeProcess } from "../../support/gantry-process.js";
import { bodyOf, Recording } from "./recording.js";

const MEMBER_SCRIPT = fileURLToPath(new URL("member.js", import.meta.url));
const SLOW = { timeout: 180_000 };
const topic = "orders";
const group = "billing";

type Event = { member: string; lease: number } & (
  { type: "started"; attempt: number; message: SeenMessage } | { type: "processed" | "aborted" | "lost" }
);

async function start(settings: Partial<GroupSettings>) {
  const server = await ServeProcess.start();
  const recording = new Recording(server.address);
  const directory = await makeTemporaryDirectory();
  const journal = join(directory, "journal");
  writeFileSync(journal, "");
  const members: RunningProcess[] = [];
  onTestFinished(async () => {
    await Promise.all(members.map((member) => member.end("SIGKILL")));
    await recording.client.close({ timeoutMs: 1000 });
    await server.dispose();
    await rm(directory, { recursive: true });
  });
  await recording.createTopic({ name: topic, queues: 2 });
  await recording.createGroup({ name: group, topic, backoffMs: [10], ...settings });
  const producer = recording.client.producer();
  let sent = 0;

  const events = () =>
    readFileSync(journal, "utf8")
      .split("\n")
      .slice(0, -1)
      .map((line) => JSON.parse(line) as Event);

  return {
    recording,
    events,
    starts: () => events().filter((event) => event.type === "started"),

    async send(count: number, keys: number) {
      const sends = Array.from({ length: count }, () => {
        const orderKey = `key-${sent % keys}`;
        const value = `order-${sent++}`;
        const operation = recording.history.send({ topic, value, orderKey });
        return recording.settle(operation, producer.send(topic, { body: bodyOf(value), orderKey }));
      });
      expect(await Promise.all(sends)).not.toContain(undefined);
    },

    spawn(name: string, ...fault: [] | [signal: string, value: string]) {
      const args = [MEMBER_SCRIPT, server.address, topic, group, name, journal, ...fault];
      members.push(new RunningProcess(process.execPath, args));
      return members.at(-1)!;
    },

    async judge() {
      await recording.drain();
      const leases = new Map<string, Lease>();
      for (const event of events()) {
        const key = `${event.member}/${event.lease}`;
        if (event.type === "started") leases.set(key, recording.history.deliver(group, event.member, event.message));
        else if (event.type === "processed") leases.get(key)!.processed();
        else if (event.type === "aborted") leases.get(key)!.ended();
        else recording.history.memberLost(event.member);
      }
      return check(recording.history);
    },
  };
}

it("hands a killed member's messages on, in order and at no cost in attempts", SLOW, async () => {
  // No lease runs out in this test: the end of the stream alone must free them.
  const test = await start({ ackTimeoutMs: 600_000 });
  await test.send(400, 10);
  expect(await test.spawn("doomed", "SIGKILL", "any").exited).toMatchObject({ signal: "SIGKILL" });
  test.spawn("first");
  test.spawn("second");
  await test.send(400, 10);

  expect(await test.judge()).toEqual([]);
  expect(test.starts().filter(({ attempt }) => attempt !== 1)).toEqual([]);
});

it("takes a frozen member's messages away, and the member starts none of them when it thaws", SLOW, async () => {
  const test = await start({ ackTimeoutMs: 3000 });
  await test.send(400, 10);
  const frozen = test.spawn("frozen", "SIGSTOP", "any");
  await expect.poll(test.events).toContainEqual({ member: "frozen", type: "lost", lease: 50 });
  // The member notes the loss before it stops itself, and a SIGCONT in between would leave it stopped for good.
  await expect.poll(() => readFileSync(`/proc/${frozen.child.pid}/status`, "utf8")).toMatch(/^State:\s+T/m);
  const healthy = test.spawn("healthy");
  await test.recording.drainGroup(group);

  const startsBeforeThaw = test.starts().length;
  frozen.signal("SIGCONT");
  const thawed = () => ({
    events: test.events().filter(({ member, lease }) => member === "frozen" && lease > 40),
    ended: frozen.child.exitCode ?? frozen.child.signalCode,
    stderr: frozen.stderr,
  });
  const aborted = expect.arrayContaining([{ member: "frozen", type: "aborted", lease: 50 }]);
  await expect.poll(thawed).toEqual({ events: aborted, ended: null, stderr: expect.any(String) });
  expect(await healthy.end("SIGTERM")).toMatchObject({ code: 0 });
  await test.send(20, 10);

  expect(await test.judge()).toEqual([]);
  const afterThaw = test.starts().slice(startsBeforeThaw);
  expect(new Set(afterThaw.map(({ message }) => message.value))).toEqual(
    new Set(Array.from({ length: 20 }, (_, index) => `order-${400 + index}`)),
  );
  expect(test.recording.history.groups.get(group)!.deadLetters).toEqual(new Set());
});

it("makes a dead letter of a message that crashes its consumers, and of none of its neighbours", SLOW, async () => {
  const poison = "order-37";
  const maxAttempts = 2;
  const test = await start({ maxAttempts, onDeadLetter: "continue", ackTimeoutMs: 600_000 });
  await test.send(200, 25);

  // The first crashes only narrow down the suspects, by half each time. Eight halvings are enough for 200 messages.
  const drained = test.recording.drainGroup(group).then(() => "drained");
  let crashes = 0;
  while ((await Promise.race([test.spawn(`member-${crashes}`, "SIGKILL", poison).exited, drained])) !== "drained")
    expect(++crashes).toBeLessThanOrEqual(1 + 8 + maxAttempts);

  expect(await test.judge()).toEqual([]);
  expect(test.recording.history.groups.get(group)!.deadLetters).toEqual(new Set([poison]));
  const attemptsOf = (poisoned: boolean) =>
    test.starts().flatMap(({ message, attempt }) => ((message.value === poison) === poisoned ? [attempt] : []));
  expect(attemptsOf(true)).toEqual([...Array<number>(crashes - 1).fill(1), 2]);
  expect(new Set(attemptsOf(false))).toEqual(new Set([1]));
});
