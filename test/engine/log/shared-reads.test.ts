import { expect, it } from "vitest";
import { fill, idOf, KiB, open, range, record, simulatedPlace } from "./harness.js";

const SIZE = 10 * KiB;

async function coldLog(count: number) {
  const place = simulatedPlace();
  const options = { segmentBytes: 4096 * KiB };
  const first = await open(place, options);
  const refs = await fill(first, range(count), SIZE);
  await first.store.close();
  return { place, refs, options };
}

it("serves interleaved readers of a backlog from few disk reads", async () => {
  const { place, refs, options } = await coldLog(1600);
  const { store } = await open(place, options);
  const before = place.disk.operationCount;
  for (let from = 0; from < refs.length; from += 160) {
    const readers = range(8).map((queue) => range(20).map((step) => from + step * 8 + queue));
    const results = await Promise.all(readers.map((ids) => store.read(ids.map((id) => refs[id]!))));
    const wrong = readers.flat().filter((id, at) => !record(id, SIZE).equals(results.flat()[at] as Buffer));
    expect(wrong).toEqual([]);
  }
  expect(place.disk.operationCount - before).toBeLessThan(refs.length / 3);
  await store.close();
});

it("reports only the damaged record of a shared window", async () => {
  const { place, refs, options } = await coldLog(500);
  const { store } = await open(place, options);
  place.disk.flipBit(
    place.disk.paths().find((path) => path.endsWith(".log"))!,
    (refs[11]!.position + 100) * 8,
  );
  await store.read([refs[0]!, refs[8]!]);
  const outcomes = await store.read([refs[3]!, refs[11]!, refs[19]!]);
  expect(outcomes.map((outcome) => (typeof outcome === "string" ? outcome : idOf(outcome)))).toEqual([
    3,
    "damaged",
    19,
  ]);
  await store.close();
});
