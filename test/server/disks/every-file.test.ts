import fs from "node:fs";
import { basename, join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { backUpData } from "../../../src/server/maintenance/backup-data.js";
import { repairData } from "../../../src/server/maintenance/repair-data.js";
import { verifyData } from "../../../src/server/maintenance/verify-data.js";
import { crc32 } from "../../../src/common/util/crc32.js";
import { encodeChecked } from "../../../src/engine/log/disk/checked-file.js";
import { fingerprint, HARMS, places, populate, readAll, samples, useFolders, withServer } from "./harness.js";

const folder = useFolders();
const KINDS = ["identity", "metadata", "reserve", "lock", "copy", "synced", ".log", ".index", ".snapshot", ".removed"];

function applies(harm: string, path: string): boolean {
  return harm === "missing" || fs.statSync(path).size > 0;
}

describe("a lone broker", () => {
  let base: string;
  let stored: string[];
  beforeAll(async () => {
    base = folder();
    stored = await withServer(base, (client) => populate(client, base));
    // Its content means nothing, and copying it would take most of the time.
    fs.truncateSync(join(base, "reserve"), 4096);
    // These are empty, and a start makes those that are missing.
    fs.rmSync(join(base, "reserve-files"), { recursive: true, force: true });
  });

  test("has no kind of file that is not tried here", () => {
    expect(new Set(samples(base).map((name) => basename(name).replace(/^[\d-]+/, "")))).toEqual(new Set(KINDS));
  });

  test.each(KINDS)("loses nothing unreported when a %s file is damaged, and goes on after a repair", async (kind) => {
    for (const name of samples(base).filter((one) => one.endsWith(kind))) {
      for (const [harm, applyHarm] of Object.entries(HARMS).filter(([one]) => applies(one, join(base, name)))) {
        const label = `${name} ${harm}`;
        const data = folder(base);
        applyHarm(join(data, name));
        const before = fingerprint(data);
        const found = await verifyData(data);
        expect(fingerprint(data), label).toEqual(before);
        const texts = found.findings.map(({ text }) => text).join("\n");
        if (!found.ok) {
          const { left, keptIn } = await repairData(found);
          expect(left, label).toEqual([]);
          if (harm !== "missing")
            expect(fingerprint(keptIn!), label).toContain(before.find((one) => one.startsWith(name)));
          expect(
            (await verifyData(data)).findings.filter(({ severity }) => severity === "damage"),
            label,
          ).toEqual([]);
        }
        await withServer(data, async (client) => {
          const read = places((await readAll(client)).messages);
          expect(stored, label).toEqual(expect.arrayContaining(read));
          const lost = stored.filter((one) => !read.includes(one)).map((one) => one.split(":").map(Number));
          if (kind !== ".log") expect(lost, label).toEqual([]);
          const named = [...texts.matchAll(/Offsets (\d+) to (\d+) of queue (\d) in topic "orders"/g)].flatMap(
            ([, from, to, queue]) => Array.from({ length: +to - +from + 1 }, (_, index) => `${queue}:${+from + index}`),
          );
          expect(named.sort(), label).toEqual(lost.map(([queue, offset]) => `${queue}:${offset}`).sort());
          const { delayed } = (await client.admin.describeTopic("orders")).status;
          expect(delayed, label).toBe(texts.includes("Delayed messages lost") ? 0 : 1);
          expect((await client.producer().send("orders", { body: "next" })).offset, label).toBeGreaterThanOrEqual(30);
        });
        fs.rmSync(data, { recursive: true });
      }
    }
  });

  test("refuses a newer version of any file, and changes nothing", async () => {
    const enveloped = samples(base).filter((name) => fs.readFileSync(join(base, name), "latin1").startsWith("GNTY"));
    expect(enveloped.length).toBeGreaterThanOrEqual(9);
    for (const name of [...enveloped, "shards/0/loss", "shards/0/0000000000000001.torn", "something-new"]) {
      const data = folder(base);
      const path = join(data, name);
      const bytes = fs.existsSync(path)
        ? fs.readFileSync(path)
        : encodeChecked({ kind: "new", version: 1 }, Buffer.of(1));
      bytes.writeUInt16LE(3, 8);
      bytes.writeUInt32LE(crc32(bytes, 8, 16 + bytes.readUInt16LE(10) + bytes.readUInt32LE(12)), 4);
      fs.writeFileSync(path, bytes);
      fs.rmSync(join(data, "lock"));
      const before = fingerprint(data);
      for (const use of [() => withServer(data, readAll), () => verifyData(data), () => backUpData(data, folder())])
        await expect(use(), name).rejects.toMatchObject({
          code: "FORMAT_UNSUPPORTED",
          message: expect.stringContaining(name),
        });
      expect(fingerprint(data), name).toEqual(before);
    }
  });
});
