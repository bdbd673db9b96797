import { describe, expect, it, vi } from "vitest";
import { silentLogger } from "../../../src/common/util/logger.js";
import { openFileStore } from "../../../src/cluster/nameserver/store/file-store.js";
import type { Store } from "../../../src/cluster/nameserver/store/store.js";
import { encodeChecked } from "../../../src/engine/log/disk/checked-file.js";
import { seededRandom, SimulatedDisk } from "../../support/simulated-disk.js";

const PATH = "/metadata";
const open = (disk) => openFileStore(disk, PATH, silentLogger);

function write(store: Store, writes: Record<string, string | undefined>, expected: Record<string, number> = {}) {
  const values = Object.entries(writes).map(
    ([key, value]) => [key, value === undefined ? value : Buffer.from(value)] as const,
  );
  return store.commit({ expected: new Map(Object.entries(expected)), writes: new Map(values) });
}

async function contentOf(store: Store) {
  return Object.fromEntries((await store.list()).map(({ key, value }) => [key, Buffer.from(value).toString()]));
}

describe("the file store", () => {
  it("lets one of several racing swaps win, and changes nothing for the others", async () => {
    const store = await open(new SimulatedDisk({ seed: 1 }));
    const revisions = await Promise.all(["a", "b"].map((name) => write(store, { key: name, [name]: "" }, { key: 0 })));
    expect(revisions).toEqual([1, undefined]);
    expect(await contentOf(store)).toEqual({ key: "a", a: "" });
    expect(await write(store, { key: undefined }, { key: 1 })).toBe(2);
    expect(await write(store, { key: "c" }, { key: 1 })).toBeUndefined();
  });

  it.each(Array.from({ length: 40 }, (_, seed) => seed))(
    "keeps every committed change through a power cut, seed %i",
    async (seed) => {
      const random = seededRandom(seed);
      const disk = new SimulatedDisk({ seed });
      const store = await open(disk);
      disk.cutAtOperation(1 + Math.floor(random() * 300));
      let committed = {};
      let attempted;
      try {
        for (let step = 0; ; step++) {
          const key = () => `k${Math.floor(random() * 6)}`;
          const writes = { [key()]: undefined, [key()]: String(step).padEnd(random() * 9000), step: String(step) };
          attempted = JSON.parse(JSON.stringify({ ...committed, ...writes }));
          await write(store, writes);
          committed = attempted;
        }
      } catch {
        expect(disk.isOff).toBe(true);
      }
      const rebooted = disk.powerCut();
      const after = await open(rebooted);
      const found = await contentOf(after);
      expect([committed, attempted]).toContainEqual(found);
      await write(after, { last: "yes" });
      expect(await contentOf(await open(rebooted.powerCut()))).toEqual({ ...found, last: "yes" });
    },
  );

  it("takes a change back out when its sync fails, and goes on", async () => {
    const disk = new SimulatedDisk({ seed: 1 });
    const store = await open(disk);
    await write(store, { a: "1" });
    disk.failNextSync();
    await expect(write(store, { b: "2" })).rejects.toMatchObject({ code: "STORAGE_FAILED", outcomeUnknown: false });
    expect(await contentOf(await open(disk))).toEqual({ a: "1" });
    await write(store, { c: "3" });
    expect(await contentOf(await open(disk.powerCut()))).toEqual({ a: "1", c: "3" });
  });

  it("writes a number of bytes in step with the changes, however many entries there are", async () => {
    const disk = new SimulatedDisk({ seed: 1 });
    let writtenBytes = 0;
    const openFile = disk.open.bind(disk);
    disk.open = async (path, mode) => {
      const file = await openFile(path, mode);
      const counted = (chunks, offset) => ((writtenBytes += chunks[0].length), file.write(chunks, offset));
      return { ...file, write: counted };
    };
    const store = await open(disk);
    for (let index = 0; index < 5000; index++) await write(store, { [`topic-${index}`]: "x".repeat(100) });
    expect(writtenBytes).toBeLessThan(4 * 5000 * 150);
    expect(await (await open(disk)).list()).toHaveLength(5000);
  });

  it("keeps what precedes damage, a copy of the file, and says so", async () => {
    const disk = new SimulatedDisk({ seed: 1 });
    const store = await open(disk);
    await write(store, { a: "1" });
    const intactBytes = disk.getFile(PATH).length;
    for (const key of "bc") await write(store, { [key]: "2" });
    disk.flipBit(PATH, (intactBytes + 20) * 8);
    const warn = vi.fn();
    expect(await contentOf(await openFileStore(disk, PATH, { ...silentLogger, warn }))).toEqual({ a: "1" });
    expect(disk.getFile(`${PATH}.damaged`)).toEqual(disk.getFile(PATH));
    expect(warn.mock.calls).toMatchObject([[{ file: PATH, intactBytes }, /damaged/]]);
  });

  it("refuses a newer format untouched", async () => {
    const disk = new SimulatedDisk({ seed: 1 });
    const newer = encodeChecked({ kind: "metadata", version: 2 }, Buffer.from("later"));
    disk.setFile(PATH, newer);
    await expect(open(disk)).rejects.toMatchObject({ code: "FORMAT_UNSUPPORTED" });
    expect([disk.paths(), disk.getFile(PATH)]).toEqual([[PATH], newer]);
  });
});
