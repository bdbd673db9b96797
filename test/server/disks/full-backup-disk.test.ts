import { randomBytes } from "node:crypto";
import fs from "node:fs";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { connect } from "../../../src/client/index.js";
import { startServer } from "../../../src/server/server.js";
import { runGantry } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { useFolders } from "./harness.js";
import { mountSmallDisk } from "./small-disk.js";

const folder = useFolders();

describeWith(["root", "mount"], "a backup or a restore onto a full disk", () => {
  it("stops at once, and says which disk is full", async () => {
    const server = await startServer();
    onTestFinished(() => server.close());
    const client = connect(server.address);
    onTestFinished(() => client.close());
    await client.producer().send("orders", { body: randomBytes(3 * 2 ** 20) });
    const [small, backups] = [folder(), folder()];
    mountSmallDisk(small, "size=1m");
    const gantry = (...words: string[]) =>
      runGantry([...words, "--server", server.address, "--timeout", "1h"], { env: { TMPDIR: small } });
    const refusal = /The disk that holds .* is full.*run the command again/;

    expect((await gantry("backup", "--to", join(small, "b"))).stderr).toMatch(refusal);
    expect(fs.readdirSync(join(small, "b"))).not.toContain("unfinished");
    expect((await gantry("backup", "--to", backups)).code).toBe(0);
    expect((await gantry("restore", "--from", backups, "--topic", "orders", "--as", "copy")).stderr).toContain(
      "TMPDIR",
    );
    expect((await gantry("restore", "--from", backups, "--to", join(small, "r"))).stderr).toMatch(refusal);
  }, 120_000);
});
