import fs from "node:fs";
import { join } from "node:path";
import { beforeAll, expect } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { verifyData } from "../../../src/server/maintenance/verify-data.js";
import { readAll, useFolders, withServer } from "../../server/disks/harness.js";
import { forgeEnvelope } from "./forgery.js";
import { type Dice, fuzz, mutate } from "./fuzz.js";

const folder = useFolders();
let base: string;
beforeAll(async () => {
  base = folder();
  await withServer(
    base,
    async (client) => {
      await client.producer().send("orders", { body: "m" });
      await client.admin.createGroup({ topic: "orders", name: "billing" });
    },
    2,
  );
  fs.rmSync(join(base, "reserve"));
});

async function withChanged(
  dice: Dice,
  names: string[],
  change: typeof forgeEnvelope,
  use: (data: string) => Promise<void>,
) {
  const data = folder(base);
  // A hole of the full size, which spares each start the filling of it.
  fs.writeFileSync(join(data, "reserve"), "");
  fs.truncateSync(join(data, "reserve"), 4 * 2 ** 20);
  const path = join(data, dice.pick(names));
  fs.writeFileSync(path, change(dice, fs.readFileSync(path)));
  await use(data);
  fs.rmSync(data, { recursive: true });
}

fuzz("damage to the metadata or a replica's mark loses no message", 8, (dice) =>
  withChanged(dice, ["metadata", "metadata", "shards/0/copy"], mutate, async (data) => {
    await verifyData(data);
    expect((await withServer(data, (client) => readAll(client))).messages).toHaveLength(1);
  }),
);

fuzz(
  "a forged identity, metadata or replica's mark is taken or refused, and no segment goes",
  20,
  (dice) =>
    withChanged(
      dice,
      ["identity", "metadata", "metadata", "metadata", "shards/0/copy"],
      forgeEnvelope,
      async (data) => {
        const refused = (error: unknown) => void expect(error).toBeInstanceOf(Error);
        await verifyData(data).catch(refused);
        await (await startServer({ data }).catch(refused))?.close();
        expect(fs.readdirSync(join(data, "shards/0"))).toContain("0000000000000000.log");
      },
    ),
  [699],
);
