import fs from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { encodeChecked } from "../../../src/engine/log/disk/checked-file.js";
import { STAGED_SUFFIX } from "../../../src/engine/log/transfer/installing.js";
import { backUpData } from "../../../src/server/maintenance/backup-data.js";
import { repairData } from "../../../src/server/maintenance/repair-data.js";
import { verifyData } from "../../../src/server/maintenance/verify-data.js";
import { fingerprint, places, populate, readAll, useFolders, withServer } from "../disks/harness.js";

const folder = useFolders();

test("the offline tools name an install that a crash interrupted, and leave it for the next start", async () => {
  const data = folder();
  const stored = await withServer(data, (client) => populate(client, data));
  const shard = join(data, "shards", fs.readdirSync(join(data, "shards"))[0]!);
  const names = fs.readdirSync(shard).filter((name) => /^\d/.test(name));
  for (const name of names) fs.renameSync(join(shard, name), join(shard, name + STAGED_SUFFIX));
  const plan = encodeChecked({ kind: "install-plan", version: 1 }, Buffer.from(JSON.stringify({ names })));
  fs.writeFileSync(join(shard, "installing"), Buffer.concat([plan].flat()));
  const before = fingerprint(data);

  const report = await verifyData(data);
  expect.soft(report).toMatchObject({
    shards: [],
    missingShards: [],
    findings: [{ severity: "notice", file: shard, text: expect.stringContaining("Start the broker") }],
  });
  expect.soft(await repairData(report)).toEqual({ done: [], left: [] });
  await expect.soft(backUpData(data, folder())).rejects.toThrow(/is being replaced/);
  expect(fingerprint(data)).toEqual(before);
  expect(places((await withServer(data, (client) => readAll(client))).messages)).toEqual(stored);
});
