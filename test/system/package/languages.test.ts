// Runs the commands of docs/languages.md as they are written, in a copy of the folders that they use.
import { cpSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { connect } from "../../../src/client/index.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { Relay } from "../../client/relay.js";
import { makeTemporaryDirectory, PROJECT_ROOT, RunningProcess, ServeProcess } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";

const page = readFileSync(join(PROJECT_ROOT, "docs/languages.md"), "utf8");

const LANGUAGES = {
  Python: { needs: ["python3"], consumer: "python/consumer.py" },
  Go: { needs: ["go"], consumer: "go/consumer.go" },
  Java: { needs: ["mvn"], consumer: "java/src/main/java/Consuming.java" },
  TypeScript: { needs: [], consumer: "typescript/consumer.ts" },
};

/** Loses the answer to the first send, and refuses the first settlements for longer than a call's own retries. */
async function startFaultyRelay(target: string) {
  const relay = await Relay.start(target);
  const fault = new GantryError("UNAVAILABLE", "The relay failed.", { retryable: true });
  const failFirst = (counts: Record<string, number>) => (name: string) => {
    if (counts[name]!-- > 0) throw fault;
  };
  relay.onResponse = failFirst({ Send: 1 });
  relay.onRequest = failFirst({ Ack: 6, Nack: 6, Release: 6 });
  return relay;
}

for (const [language, { needs, consumer }] of Object.entries(LANGUAGES)) {
  it(`the ${language} consumer has at most 50 lines of code, imports included`, () => {
    const lines = readFileSync(join(PROJECT_ROOT, "examples", consumer), "utf8").split("\n");
    expect(lines.filter((line) => !/^\s*($|\/\/|#|\/\*\*|""")/.test(line)).length).toBeLessThanOrEqual(50);
    expect(lines.filter((line) => line.length > 120)).toEqual([]);
  });

  describeWith(needs, `the ${language} example`, () => {
    it("sends once and consumes, goes on after failed calls and a crash of the broker, and finishes its work at a SIGTERM", async () => {
      const written = new RegExp(`## ${language}.*\n+\`\`\`sh\n([^\`]+)`).exec(page)![1]!;
      // The signal is for the program, and not for the shell.
      const commands = written.replace(/.+\n$/, "exec $&");
      const root = await makeTemporaryDirectory();
      for (const folder of ["examples", "proto", "package.json"])
        cpSync(join(PROJECT_ROOT, folder), join(root, folder), { recursive: true });
      for (const folder of ["node_modules", "dist"]) symlinkSync(join(PROJECT_ROOT, folder), join(root, folder));
      const server = await ServeProcess.start();
      const client = connect(server.address);
      // Each handler takes a second, so it needs its lease renewed.
      const group = { topic: "orders", name: "billing" };
      await client.admin.createGroup({ ...group, ackTimeoutMs: 200, maxAttempts: 1 });
      const relay = await startFaultyRelay(server.address);
      const example = new RunningProcess("sh", ["-ec", commands], {
        cwd: root,
        group: true,
        env: { GANTRY_SERVER: relay.address },
      });
      onTestFinished(async () => {
        example.signal("SIGKILL");
        await client.close();
        await server.dispose();
        await example.exited;
        rmSync(root, { recursive: true, force: true });
      });
      const queues = async () => (await client.admin.describeGroup(group)).status.queues;
      const queuesBehind = async () => (await queues()).filter(({ offset, nextOffset }) => offset < nextOffset).length;

      await example.waitFor("stdout", /received placed\nreceived paid\n/);
      await expect.poll(queuesBehind).toBe(0);
      await server.restart();
      const orphan = await client
        .producer({ transactionGroup: "checkout", firstCheckMs: 0 })
        .prepare("orders", { body: "orphan" });
      await client.producer().send("orders", { body: "shipped" });
      await example.waitFor("stdout", /received shipped\n/);
      await expect.poll(queuesBehind).toBe(0);
      await expect.poll(async () => (await client.admin.describeTopic("orders")).status.undecided).toBe(0);
      await expect(orphan.commit()).rejects.toMatchObject({ code: "TRANSACTION_CONFLICT" });

      const producer = client.producer();
      await producer.send("orders", { body: "" });
      await expect.poll(async () => (await queues()).some(({ dead }) => dead === 1)).toBe(true);
      for await (const { error } of client.admin.listDeadLetters({ topic: "orders", group: "billing" }))
        expect(error).toContain("the order is empty");

      // It wakes up to 50 messages and their withdrawal. It may start 32 before it has read that, but no more.
      example.signal("SIGSTOP");
      await Promise.all(Array.from({ length: 50 }, () => producer.send("orders", { body: "skipped" })));
      await expect.poll(async () => (await queues()).reduce((sum, { inFlight }) => sum + inFlight, 0)).toBe(50);
      await client.admin.seekGroup({ ...group, to: "latest" });
      example.signal("SIGCONT");

      // One after the other, these would take half a minute.
      const many = Array.from({ length: 32 }, (_, index) => `many${index}`);
      await Promise.all(many.map((body) => producer.send("orders", { body })));
      await example.waitFor("stdout", /(received many\d+\n){32}/);
      example.signal("SIGTERM");
      // The JVM reports the signal, however well it has stopped.
      expect(await example.exited).toMatchObject({ code: language === "Java" ? 143 : 0 });
      expect(await queuesBehind()).toBe(0);
      const bodies = example.stdout.replace(/(received skipped\n){1,32}/, "").match(/(?<=received )\w+/g)!;
      expect([bodies.slice(0, 3), bodies.slice(3).sort()]).toEqual([["placed", "paid", "shipped"], many.sort()]);
    });
  });
}
