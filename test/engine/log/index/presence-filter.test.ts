import { expect, test } from "vitest";
import type { Indexer, Term } from "../../../../src/engine/log/log-store.js";
import { files, getFile, idOf, open, type Opened, range, record, setFile, simulatedPlace } from "../harness.js";

const KIND = 6;

function termOf(id: number, kind = KIND): Term {
  return { high: kind * 2 ** 28 + (Math.imul(id, 0x85ebca6b) >>> 4), low: Math.imul(id ^ 0x5bd1, 0xc2b2ae35) >>> 0 };
}

/** The kinds on both sides have entries too. An entry's major is its record's id. */
const indexer: Indexer = (bytes, terms) => {
  for (const kind of [KIND - 1, KIND, KIND + 1]) {
    const { high, low } = termOf(idOf(bytes), kind);
    terms.add(high, low, idOf(bytes), 0);
  }
};

const passed = ({ store }: Opened, ids: number[], fromMajor = 0) =>
  ids.filter((id) => store.mayHave(termOf(id), fromMajor)).length;

async function putAll(opened: Opened, ids: number[]) {
  await opened.put(...ids.map((id) => record(id, 20)));
}

async function expectFiltered(opened: Opened, count: number) {
  expect(passed(opened, range(count))).toBe(count);
  await opened.store.idle();
  expect(passed(opened, range(count))).toBe(count);
  expect(passed(opened, range(10_000, 1_000_000))).toBeLessThan(100);
}

test("never denies a term that is there, through growth, merges, a restart and a damaged file", async () => {
  const place = simulatedPlace();
  let opened = await open(place, { indexer });
  const count = 30_000;
  for (let first = 0; first < count; first += 1000) {
    await putAll(opened, range(1000, first));
    expect(passed(opened, range(first + 1000))).toBe(first + 1000);
  }
  await expectFiltered(opened, count);
  await opened.snapshot();
  await opened.store.close();

  opened = await open(place, { indexer });
  await expectFiltered(opened, count);
  await opened.store.close();

  const [path] = await files(place, ".index");
  const bytes = await getFile(place, path!);
  await setFile(place, path!, Buffer.from(bytes).fill(0, 4096, bytes.length - 4096));
  opened = await open(place, { indexer });
  passed(opened, [0]);
  await opened.store.idle();
  await expectFiltered(opened, count);
  await opened.store.close();
});

test("leaves out older entries, until they are asked for", async () => {
  const opened = await open(simulatedPlace(), { indexer });
  await putAll(opened, range(2000));
  passed(opened, [0], 1000);
  await opened.store.idle();
  expect(passed(opened, range(1000), 1000)).toBeLessThan(10);
  expect(passed(opened, range(1000, 1000), 1000)).toBe(1000);
  await expectFiltered(opened, 2000);
  await opened.store.close();
});
