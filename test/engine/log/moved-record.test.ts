import { expect, it, vi } from "vitest";
import { ALL, fill, KiB, open, range, record, settle, simulatedPlace, START } from "./harness.js";

it("finds a record that is carried forward, and its segment removed, while a search waits for the disk", async () => {
  const place = simulatedPlace();
  const first = await open(place, { segmentBytes: 8 * KiB });
  await fill(first, range(6), 3 * KiB);
  await first.snapshot();
  await first.snapshot();
  await first.store.close();

  let gate: Promise<void> | undefined;
  let waiting = 0;
  const openFile = place.disk.open.bind(place.disk);
  vi.spyOn(place.disk, "open").mockImplementation(async (path, mode) => {
    const file = await openFile(path, mode);
    if (!path.endsWith(".index")) return file;
    const read = file.read.bind(file);
    file.read = async (...args) => {
      if (gate) waiting++;
      await gate;
      return read(...args);
    };
    return file;
  });
  const { store, put } = await open(place, { segmentBytes: 8 * KiB });
  let release!: () => void;
  gate = new Promise((resolve) => (release = resolve));
  const search = store.scan(ALL, START, 100);
  await settle();
  expect(waiting).toBeGreaterThan(0);
  gate = undefined;

  await put(record(0, 3 * KiB), record(1, 3 * KiB));
  await store.removeSegment(0);
  release();
  expect((await search).map(({ major }) => major)).toEqual(range(6));
  await store.close();
});
