// Several cores on a directory that the release wrote, and for the release's SDK.
import { rm } from "node:fs/promises";
import { expect, it, onTestFinished } from "vitest";
import { PATIENT, Node, SLOW } from "../../cluster/process-cluster.js";
import { freePort, GANTRY_COMMAND, makeTemporaryDirectory } from "../../support/gantry-process.js";
import { Traffic } from "../../support/keyed-traffic.js";
import { RELEASE_COMMAND, releaseSdk } from "../../support/release.js";

it("goes on with two cores after the release was killed", SLOW, async () => {
  const server = new Node("server", `127.0.0.1:${await freePort()}`, await makeTemporaryDirectory(), ["serve"]);
  const patience = { timeoutMs: PATIENT.timeout, connectTimeoutMs: PATIENT.timeout };
  const client = (await releaseSdk()).connect(server.address, patience);
  onTestFinished(async () => {
    await client.close({ timeoutMs: 0 });
    await server.kill();
    await rm(server.data, { recursive: true, force: true });
  });
  server.command = RELEASE_COMMAND;
  await server.start();
  const old = new Traffic(client, "old");
  await old.flows();
  await server.kill();

  server.command = GANTRY_COMMAND;
  await server.start("--cores", "2");
  expect((await client.admin.describeCluster()).shards).toHaveLength(2);
  for (const traffic of [old, new Traffic(client, "new")]) {
    await traffic.flows();
    await traffic.stop();
    await traffic.expectStored(client, "billing");
  }
  await server.stop();
  expect(await server.verify()).toMatchObject({ code: 0 });
});
