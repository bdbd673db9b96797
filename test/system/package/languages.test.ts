// Runs the commands of docs/languages.md as they are written, in a copy of the folders that they use.
import { cpSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { connect } from "../../../src/client/index.js";
import { makeTemporaryDirectory, PROJECT_ROOT, RunningProcess, ServeProcess } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";

const page = readFileSync(join(PROJECT_ROOT, "docs/languages.md"), "utf8");

for (const [language, needs] of Object.entries({ Python: ["python3"], Go: ["go"], Java: ["mvn"], TypeScript: [] })) {
  describeWith(needs, `the ${language} example`, () => {
    it("sends, commits, consumes, and after a crash of the broker consumes and answers a check-back", async () => {
      const commands = new RegExp(`## ${language}.*\n+\`\`\`sh\n([^\`]+)`).exec(page)![1]!;
      const root = await makeTemporaryDirectory();
      for (const folder of ["examples", "proto"])
        cpSync(join(PROJECT_ROOT, folder), join(root, folder), { recursive: true });
      symlinkSync(join(PROJECT_ROOT, "node_modules"), join(root, "node_modules"));
      const server = await ServeProcess.start();
      const client = connect(server.address);
      const example = new RunningProcess("sh", ["-ec", commands], {
        cwd: root,
        group: true,
        env: { GANTRY_SERVER: server.address },
      });
      onTestFinished(async () => {
        example.signal("SIGKILL");
        await client.close();
        await server.dispose();
        await example.exited;
        rmSync(root, { recursive: true, force: true });
      });
      const queuesBehind = async () =>
        (await client.admin.describeGroup({ topic: "orders", name: "billing" })).status.queues.filter(
          ({ offset, nextOffset }) => offset < nextOffset,
        ).length;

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
      expect(example.stdout.match(/received \w+/g)).toEqual(["received placed", "received paid", "received shipped"]);
    });
  });
}
