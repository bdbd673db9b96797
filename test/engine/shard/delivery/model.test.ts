import { afterEach, expect, test, vi } from "vitest";
import { Backlog } from "../../../../src/engine/shard/delivery/dispatch/backlog.js";
import { LogWalk } from "../../../../src/engine/shard/delivery/dispatch/log-walk.js";
import { Member } from "../../../../src/engine/shard/delivery/dispatch/member.js";
import { ReadAhead } from "../../../../src/engine/shard/delivery/dispatch/read-ahead.js";
import { Rereader } from "../../../../src/engine/shard/delivery/dispatch/rereader.js";
import { Roster } from "../../../../src/engine/shard/delivery/dispatch/roster.js";
import { QueueDraft } from "../../../../src/engine/state/groups/progress-draft.js";
import { simulate } from "./simulation.js";

const QUICK_SEEDS = 25;
/** For a longer run: GANTRY_MODEL_SEEDS=3000 npx vitest run test/engine/shard/delivery/model */
const SEEDS = Number(process.env.GANTRY_MODEL_SEEDS ?? QUICK_SEEDS);

async function simulateAll(end: number, first = 0) {
  for (let seed = first; seed < end; seed++) await simulate(seed);
}

afterEach(() => void vi.restoreAllMocks());

test("random steps keep order, budgets and counts, lose nothing, and drain", { timeout: SEEDS * 5000 }, async () => {
  const rarePaths = {
    parking: vi.spyOn(QueueDraft.prototype, "park"),
    refilling: vi.spyOn(Rereader.prototype, "wantRefill"),
    rereading: vi.spyOn(Rereader.prototype, "reload"),
    suspects: vi.spyOn(Roster.prototype, "chooseForSuspect"),
  };
  await simulateAll(QUICK_SEEDS);
  for (const [name, spy] of Object.entries(rarePaths)) expect(spy.mock.calls.length, name).toBeGreaterThan(50);
  // Spies keep their arguments alive.
  vi.restoreAllMocks();
  await simulateAll(SEEDS, QUICK_SEEDS);
});

test("the same holds when runs come from a walk along the log", { timeout: SEEDS * 5000 }, async () => {
  vi.spyOn(ReadAhead.prototype, "isWalkWorthTrying").mockImplementation(function (this: ReadAhead) {
    return this["wanting"].size > 0 && this["walk"] === undefined && this["readsBeforeWalk"] < 1024;
  });
  const steps = vi.spyOn(LogWalk.prototype, "step");
  await simulateAll(Math.ceil(SEEDS / 2));
  expect(steps.mock.calls.length).toBeGreaterThan(100);
});

const sabotage: [string, RegExp, () => unknown][] = [
  [
    "a follower goes to a client that does not keep the sequence",
    /two live leases/,
    () => vi.spyOn(Roster.prototype, "mayFollow").mockImplementation((member) => member.takesHead),
  ],
  [
    "a rebuilt dispatcher forgets its failures and parked keys",
    /skipped ahead|idle beside|never delivered/,
    () => vi.spyOn(Backlog.prototype, "restore").mockReturnValue(),
  ],
  [
    "a parked key is never refilled",
    /idle beside|never delivered|ready/,
    () => vi.spyOn(Rereader.prototype, "wantRefill").mockReturnValue(),
  ],
  [
    "progress under a parked key is not stored",
    /brought back|ready/,
    () => vi.spyOn(QueueDraft.prototype, "unpark").mockReturnValue(),
  ],
  [
    "a member takes any number of suspects",
    /a second suspect/,
    () =>
      vi.spyOn(Roster.prototype, "chooseForSuspect").mockImplementation(function (this: Roster) {
        return this.choose();
      }),
  ],
  [
    "a member's budget is ignored",
    /over the budget|full stream/,
    () => vi.spyOn(Member.prototype, "takesHead", "get").mockReturnValue(true),
  ],
];

test.each(sabotage)("the model notices when %s", async (_name, complaint, breakIt) => {
  breakIt();
  await expect(simulateAll(50)).rejects.toThrow(complaint);
});
