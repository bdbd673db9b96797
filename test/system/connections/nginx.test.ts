import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { all, backlog, clientOf, failure, gate, range, SETTLED, setUp } from "../../client/harness.js";
import { PROJECT_ROOT } from "../../support/gantry-process.js";
import { startNginx } from "../../support/nginx.js";
import { describeWith } from "../../support/outside-programs.js";

async function behindNginx(directives?: string) {
  const server = await setUp();
  const nginx = await startNginx(server.address, directives);
  return { server, nginx, client: clientOf(nginx.address, { direct: false }) };
}

describeWith(["nginx"], "behind nginx", () => {
  it("a running handler keeps its lease through GOAWAYs and a reload, and no call's outcome is unknown", async () => {
    const { server, nginx, client } = await behindNginx();
    await client.producer().send("t", { body: "long" });
    const [started, finish] = [gate(), gate()];
    const seen: unknown[] = [];
    client.consume({ topic: "t", group: "g", onError: (error) => seen.push(error) }, async (message) => {
      seen.push(message.attempt);
      started.open();
      await finish.opened;
    });
    await started.opened;
    // Past the first ping, at 10 s, on a connection that nginx closes after 1,000 calls.
    const pinged = sleep(11_000);
    // These calls may not be repeated if their outcome is unknown.
    const purge = async () => {
      for (let call = 0; call < 150; call++) await client.admin.purgeDeadLetters({ topic: "t", group: "g", all: true });
    };
    await Promise.all(range(16).map(purge));
    nginx.reload();
    await pinged;
    finish.open();
    await expect.poll(() => backlog(server.client, { topic: "t", name: "g" })).toEqual(SETTLED);
    expect(seen).toEqual([1]);
  });

  it.each([
    { what: "at once", together: 120 },
    { what: "a few at a time", together: 4 },
  ])("sends far past the limit on a body, $what, arrive once and in order", async ({ together }) => {
    const { server, client } = await behindNginx();
    const producer = client.producer();
    const send = (index: number) => producer.send("t", { body: String(index).padEnd(100_000), orderKey: "k" });
    for (let first = 0; first < 120; first += together)
      await Promise.all(range(together).map((at) => send(first + at)));
    const stored = await all(server.client.read({ topic: "t" }));
    expect(stored.map((message) => Number(message.text()))).toEqual(range(120));
  });

  it("a message past that limit fails with the setting's name, and later ones go", async () => {
    const { client } = await behindNginx();
    const producer = client.producer();
    const large = { body: Buffer.alloc(2_000_000) };
    const refusal = { code: "LIMIT_EXCEEDED", retryable: false, hint: expect.stringContaining("client_max_body_size") };
    expect(await failure(producer.send("t", large))).toMatchObject({ ...refusal, outcomeUnknown: false });
    await producer.send("t", { orderKey: "k" });
    expect(await failure(producer.send("t", { ...large, orderKey: "k" }))).toMatchObject(refusal);
    await producer.send("t", { orderKey: "k" });
  });

  it("the largest message goes both ways with the documented settings", async () => {
    const page = await readFile(join(PROJECT_ROOT, "docs/deployment.md"), "utf8");
    const { client } = await behindNginx(/listen 7440 http2;(.*?)location/s.exec(page)![1]);
    await client.producer().send("t", { body: Buffer.alloc(4_000_000) });
    expect((await all(client.read({ topic: "t" }))).map(({ body }) => body.length)).toEqual([4_000_000]);
  });
});
