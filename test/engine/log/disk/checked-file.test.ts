import { join } from "node:path";
import { expect, it } from "vitest";
import { readCheckedFile, writeCheckedFile } from "../../../../src/engine/log/disk/checked-file.js";
import { SimulatedDisk } from "../../../support/simulated-disk.js";
import { PLACES, range } from "../harness.js";

const FORMAT = { kind: "example", version: 1 };

it.each(PLACES)("round-trips on $on, and tells absent, foreign and newer files apart", async ({ newPlace }) => {
  const { disk, directory } = newPlace();
  await disk.makeDirectory(directory);
  const path = join(directory, "file");
  expect(await readCheckedFile(disk, path, FORMAT)).toBeUndefined();
  await writeCheckedFile(disk, path, FORMAT, Buffer.from("hello"));
  expect(String(await readCheckedFile(disk, path, FORMAT))).toBe("hello");
  await expect(readCheckedFile(disk, path, { ...FORMAT, kind: "other" })).rejects.toMatchObject({
    code: "DATA_DAMAGED",
  });
  await writeCheckedFile(disk, path, { ...FORMAT, version: 2 }, Buffer.alloc(0));
  await expect(readCheckedFile(disk, path, FORMAT)).rejects.toMatchObject({ code: "FORMAT_UNSUPPORTED" });
});

it("names the file after any flip, cut or addition", async () => {
  const disk = new SimulatedDisk({ seed: 1 });
  await writeCheckedFile(disk, "/file", FORMAT, Buffer.from("hello"));
  const good = disk.getFile("/file");
  const refused = () =>
    expect(readCheckedFile(disk, "/file", FORMAT)).rejects.toMatchObject({
      code: "DATA_DAMAGED",
      message: expect.stringContaining('"/file"'),
    });
  for (const bit of range(good.length * 8)) {
    disk.setFile("/file", good);
    disk.flipBit("/file", bit);
    await refused();
  }
  for (const bytes of [...range(good.length).map((size) => good.subarray(0, size)), Buffer.concat([good, good])]) {
    disk.setFile("/file", bytes);
    await refused();
  }
});

it("holds the old content or the new after a power cut at any step", async () => {
  const seen = new Set<string>();
  for (const seed of range(160)) {
    const disk = new SimulatedDisk({ seed });
    await writeCheckedFile(disk, "/file", FORMAT, Buffer.alloc(2000, "a"));
    disk.cutAtOperation(1 + (seed % 8));
    const done = await writeCheckedFile(disk, "/file", FORMAT, Buffer.alloc(3000, "b")).then(
      () => true,
      () => false,
    );
    const payload = await readCheckedFile(disk.powerCut(), "/file", FORMAT);
    seen.add(`${done ? "done" : "cut"} ${payload?.length}`);
  }
  expect([...seen].sort()).toEqual(["cut 2000", "cut 3000", "done 3000"]);
});
