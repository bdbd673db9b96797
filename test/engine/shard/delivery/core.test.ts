import { afterEach, expect, test, vi } from "vitest";
import { Backlog } from "../../../../src/engine/shard/delivery/dispatch/backlog.js";
import { Backlogs } from "../../../../src/engine/shard/delivery/dispatch/backlogs.js";
import { Member } from "../../../../src/engine/shard/delivery/dispatch/members/member.js";
import { Rereads } from "../../../../src/engine/shard/delivery/dispatch/rereads.js";
import { Roster } from "../../../../src/engine/shard/delivery/dispatch/members/roster.js";
import { SuspectLock } from "../../../../src/engine/shard/delivery/dispatch/suspect-lock.js";
import { QueueDraft } from "../../../../src/engine/state/groups/progress-draft.js";
import { simulateCore } from "./core-simulation.js";

/** For a longer run: GANTRY_CORE_SEEDS=20000 npx vitest run test/engine/shard/delivery/core */
const SEEDS = Number(process.env.GANTRY_CORE_SEEDS ?? 1000);

async function simulateAll(count: number) {
  for (let seed = 0; seed < count; seed++) {
    simulateCore(seed);
    // The test runner needs the event loop now and then.
    if (seed % 50 === 49) await new Promise(setImmediate);
  }
}

afterEach(() => void vi.restoreAllMocks());

test("the core keeps order, budgets and its invariants, loses nothing, and drains", { timeout: SEEDS * 200 }, () =>
  simulateAll(SEEDS),
);

test("the random steps reach the rare paths", async () => {
  const rarePaths = {
    parking: vi.spyOn(QueueDraft.prototype, "park"),
    refilling: vi.spyOn(Rereads.prototype, "supplyKey"),
    rereading: vi.spyOn(Rereads.prototype, "supplyRuns"),
    redriving: vi.spyOn(Rereads.prototype, "supplyLetters"),
    halving: vi.spyOn(Backlog.prototype, "withhold"),
    boosting: vi.spyOn(Backlog.prototype, "boost"),
    expiring: vi.spyOn(Backlog.prototype, "expire"),
    recalling: vi.spyOn(Member.prototype, "recall"),
  };
  await simulateAll(100);
  for (const [name, spy] of Object.entries(rarePaths)) expect(spy.mock.calls.length, name).toBeGreaterThan(1);
});

const sabotage: [string, RegExp, () => unknown][] = [
  [
    "a follower goes to a client that does not keep the sequence",
    /two live leases/,
    () => vi.spyOn(Roster.prototype, "mayFollow").mockImplementation((member) => member.takesHead()),
  ],
  [
    "keys are not tracked when a second member joins",
    /two live leases|followers|skipped ahead|not tracked/,
    () =>
      vi.spyOn(Backlogs.prototype, "adjustTracking").mockImplementation(function (this: Backlogs) {
        if (this.all().length === 0) this["keys"] = { kind: "untracked" };
      }),
  ],
  [
    "a rebuilt core forgets its failures and parked keys",
    /skipped ahead|idle beside|never delivered|forgotten|Broken invariant/,
    () => vi.spyOn(Backlog.prototype, "restore").mockReturnValue(),
  ],
  [
    "a parked key is never refilled",
    /idle beside|never delivered/,
    () => vi.spyOn(Rereads.prototype, "supplyKey").mockReturnValue(),
  ],
  [
    "progress under a parked key is not stored",
    /brought back|stored wrongly|forgotten/,
    () => vi.spyOn(QueueDraft.prototype, "unpark").mockReturnValue(),
  ],
  [
    "a member takes any number of suspects",
    /too many suspects/,
    () => vi.spyOn(Member.prototype, "takesSuspect").mockReturnValue(true),
  ],
  [
    "suspects go out whoever has the lock",
    /against the lock/,
    () => vi.spyOn(SuspectLock.prototype, "admits").mockReturnValue(true),
  ],
  [
    "a crash is charged without the lock",
    /attempt \d|another failure|stored wrongly|idle beside|skipped ahead/,
    () => vi.spyOn(SuspectLock.prototype, "covers").mockReturnValue(true),
  ],
  [
    "a member's room is ignored",
    /over the budget|full stream/,
    () => vi.spyOn(Roster.prototype, "mayFollow").mockImplementation((member) => member.options.keepsSequence),
  ],
];

test.each(sabotage)("the model notices when %s", async (_name, complaint, breakIt) => {
  breakIt();
  await expect(simulateAll(200)).rejects.toThrow(complaint);
});
