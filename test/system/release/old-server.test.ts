// Today's SDK against the release's server, which knows neither packed receipts nor batches of several topics.
import { rm } from "node:fs/promises";
import { expect, it, onTestFinished } from "vitest";
import { bodies, clientOf, range } from "../../client/harness.js";
import { SLOW } from "../../cluster/process-cluster.js";
import { spawnGantry } from "../../support/gantry-process.js";
import { RELEASE_COMMAND } from "../../support/release.js";
import { freePort, makeTemporaryDirectory } from "../../support/gantry-process.js";

it("takes batches, and sends to many topics at once", SLOW, async () => {
  const [data, address] = [await makeTemporaryDirectory(), `127.0.0.1:${await freePort()}`];
  const server = spawnGantry(["serve", "--data", data, "--listen", address], { command: RELEASE_COMMAND });
  onTestFinished(async () => {
    await server.end("SIGKILL");
    await rm(data, { recursive: true, force: true });
  });
  await server.waitFor("stdout", /listening on/);
  const client = clientOf(address);
  const producer = client.producer();
  const topics = range(8).map((n) => `topic-${n}`);
  for (const round of range(2)) {
    const batch = (topic: string) => range(2).map(() => ({ body: topic, orderKey: "k" }));
    for (const receipts of await Promise.all(topics.map((topic) => producer.sendBatch(topic, batch(topic))))) {
      expect(receipts.map(({ offset }) => offset)).toEqual([2 * round, 2 * round + 1]);
    }
  }
  for (const topic of topics) expect(await bodies(client, topic)).toEqual([topic, topic, topic, topic]);
});
