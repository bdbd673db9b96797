// The release stored its default idle limit, 7 days, in every group.
import { rm } from "node:fs/promises";
import { expect, it, onTestFinished } from "vitest";
import { setUp } from "../../client/harness.js";
import { freePort, makeTemporaryDirectory, spawnGantry } from "../../support/gantry-process.js";
import { RELEASE_COMMAND, releaseSdk } from "../../support/release.js";

const DAY = 86_400_000;
const STORED = { old: undefined, three: 3 * DAY, updated: undefined, recreated: 7 * DAY };

async function writeWithRelease(data: string, signal: "SIGTERM" | "SIGKILL"): Promise<void> {
  const address = `127.0.0.1:${await freePort()}`;
  const server = spawnGantry(["serve", "--data", data, "--listen", address], { command: RELEASE_COMMAND });
  onTestFinished(() => server.end("SIGKILL").then(() => rm(data, { recursive: true, force: true })));
  await server.waitFor("stdout", /listening on/);
  const client = (await releaseSdk()).connect(address);
  for (const [topic, maxIdleMs] of Object.entries(STORED))
    await client.admin.createGroup({ topic, name: "g", maxIdleMs });
  await client.admin.createGroup({ topic: "vacant", name: "g", mode: "broadcast" });
  await client.consume({ topic: "named", group: "g", mode: "broadcast", member: "m" }, () => undefined).ready;
  await client.close();
  const sender = (await releaseSdk()).connect(address);
  for (const topic of [...Object.keys(STORED), "vacant", "named"]) await sender.producer().send(topic, { body: "" });
  await sender.close();
  await server.end(signal);
}

it.each(["SIGTERM", "SIGKILL"] as const)(
  "lifts that limit, and keeps one that is asked for, after %s",
  async (signal) => {
    const data = await makeTemporaryDirectory();
    await writeWithRelease(data, signal);
    const { admin, producer, restart, advanceClock } = await setUp({ data, shards: undefined });
    await admin.updateGroup({ topic: "old", name: "g", maxAttempts: 3 });
    await admin.updateGroup({ topic: "updated", name: "g", maxIdleMs: 7 * DAY });
    await admin.createGroup({ topic: "recreated", name: "g", maxIdleMs: 7 * DAY });
    await admin.createGroup({ topic: "new", name: "g", maxIdleMs: 7 * DAY });
    await producer.send("new", { body: "" });
    await restart();
    await advanceClock(8 * DAY);

    const daysAndKept = async (topic: string) => [
      (await admin.describeGroup({ topic, name: "g" })).maxIdleMs / DAY,
      (await admin.describeTopic(topic)).status.queues.reduce((sum, { messages }) => sum + messages, 0),
    ];
    const expected = {
      new: [7, 0],
      three: [3, 0],
      updated: [7, 0],
      recreated: [7, 0],
      old: [0, 1],
      vacant: [0, 1],
      named: [0, 1],
    };
    for (const [topic, values] of Object.entries(expected))
      await expect.poll(() => daysAndKept(topic), { message: topic }).toEqual(values);
  },
);
