import { rm } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { makeTemporaryDirectory, runGantry, ServeProcess } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { makeAuthority } from "./harness.js";

describeWith(["openssl"], "the commands", () => {
  it("lead from a new server to a revoked token", async () => {
    const folder = await makeTemporaryDirectory();
    const authority = await makeAuthority(folder, "ca");
    const [{ files }, shop] = await Promise.all([authority.issue("node"), authority.issue("shop")]);
    const key = join(folder, "gantry.key");
    const args = [
      "--cluster-key",
      key,
      "--tls-cert",
      files.tlsCert,
      "--tls-key",
      files.tlsKey,
      "--tls-ca",
      files.tlsCa,
    ];
    const server = await ServeProcess.start({ args: [...args, "--log-level", "debug"] });
    onTestFinished(() => server.dispose().then(() => rm(folder, { recursive: true })));
    const envOf = (token: string) => ({ env: { GANTRY_TLS_CA: authority.file, GANTRY_TOKEN: token } });
    const run = (token: string, command: string) => server.run(command.split(" "), envOf(token));
    const done = async (token: string, command: string) => {
      const { code, stdout, stderr } = await run(token, command);
      expect(code, stderr).toBe(0);
      return stdout.trim();
    };

    const admin = await done("", `token bootstrap --cluster-key ${key}`);
    await Promise.all([done(admin, "topic create orders"), done(admin, "principal create shop")]);
    const [rules, token, accessKey] = await Promise.all([
      done(admin, "principal grant shop send,consume --topic orders --group shop*"),
      done(admin, "token create shop --note checkout"),
      done(admin, "access-key create shop --json"),
      done(admin, "certificate add shop shop"),
    ]);
    expect(rules).toMatch(/send +orders +-\nconsume +orders +shop\*/);
    expect(JSON.parse(accessKey)).toMatchObject({ kind: "access-key", secret: expect.stringMatching(/^\w{48}$/) });

    const consumer = server.spawn(["consume", "orders", "--group", "shop-1"], envOf(token));
    onTestFinished(async () => void (await consumer.end("SIGKILL")));
    await done("", `send orders hello --tls-cert ${shop.files.tlsCert} --tls-key ${shop.files.tlsKey}`);
    await consumer.waitFor("stdout", /hello/);
    const [unauthenticated, overreach, otherGroup, listed] = await Promise.all([
      run("", "topic list"),
      run(token, "token list"),
      run(token, "consume orders --group billing"),
      done(admin, "token list shop --json"),
    ]);
    expect(unauthenticated).toMatchObject({ code: 1, stderr: expect.stringContaining("GANTRY_TOKEN") });
    expect(overreach).toMatchObject({ code: 1, stderr: expect.stringContaining("no right to admin on the cluster") });
    expect(otherGroup.stderr).toContain("gantry principal grant shop consume --topic orders --group billing\n");
    expect(JSON.parse(listed)).toMatchObject({ principal: "shop", note: "checkout" });
    await done(admin, `token revoke ${JSON.parse(listed).id} --yes`);
    expect(await consumer.exited).toMatchObject({ code: 1, stderr: expect.stringContaining("revoked") });

    const { stderr: log } = await server.stop();
    expect(log).toMatch(/"principal":"admin".*"operation":"principals.revokeCredential"/);
    for (const secret of [admin, token, JSON.parse(accessKey).secret])
      expect(log + listed).not.toContain(secret.slice(-48));
    // Thirteen processes in a row need longer than other tests on a busy machine.
  }, 240_000);
});

it.each([
  ["principal", "grant", "shop", "consume", "--topic", "orders", "--group", ""],
  ["principal", "grant", "shop", "admin"],
])("refuses a rule that an unset variable would widen: %s %s %s %s", async (...words) => {
  expect(await runGantry([...words, "--server", "127.0.0.1:1"])).toMatchObject({ code: 2 });
});
