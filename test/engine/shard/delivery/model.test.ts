import { afterEach, expect, test, vi } from "vitest";
import { Backlog } from "../../../../src/engine/shard/delivery/dispatch/backlog.js";
import { Member } from "../../../../src/engine/shard/delivery/dispatch/member.js";
import { Rereads } from "../../../../src/engine/shard/delivery/dispatch/rereads.js";
import { Roster } from "../../../../src/engine/shard/delivery/dispatch/roster.js";
import { QueueDraft } from "../../../../src/engine/state/groups/progress-draft.js";
import { RecordingMember } from "../../../support/shard-harness.js";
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
    refilling: vi.spyOn(Rereads.prototype, "supplyKey"),
    rereading: vi.spyOn(Rereads.prototype, "supplyRuns"),
    suspects: vi.spyOn(Roster.prototype, "chooseForSuspect"),
  };
  await simulateAll(QUICK_SEEDS);
  for (const [name, spy] of Object.entries(rarePaths)) expect(spy.mock.calls.length, name).toBeGreaterThan(50);
  // Spies keep their arguments alive.
  vi.restoreAllMocks();
  await simulateAll(SEEDS, QUICK_SEEDS);
});

const sabotage: [string, RegExp, () => unknown][] = [
  [
    "a follower goes to a client that does not keep the sequence",
    /two live leases/,
    () => vi.spyOn(Roster.prototype, "mayFollow").mockImplementation((member) => member.takesHead()),
  ],
  [
    "a rebuilt dispatcher forgets its failures and parked keys",
    /skipped ahead|idle beside|never delivered|Broken invariant/,
    () => vi.spyOn(Backlog.prototype, "restore").mockReturnValue(),
  ],
  [
    "a parked key is never refilled",
    /idle beside|never delivered|ready/,
    () => vi.spyOn(Rereads.prototype, "supplyKey").mockReturnValue(),
  ],
  [
    "progress under a parked key is not stored",
    /brought back|ready|blocked/,
    () => vi.spyOn(QueueDraft.prototype, "unpark").mockReturnValue(),
  ],
  [
    "a member takes any number of suspects",
    /too many suspects/,
    () => vi.spyOn(Member.prototype, "takesSuspect").mockReturnValue(true),
  ],
  [
    "a member's budget is ignored",
    /over the budget|full stream/,
    () => vi.spyOn(RecordingMember.prototype, "roomMessages").mockReturnValue(1000),
  ],
];

test.each(sabotage)("the model notices when %s", async (_name, complaint, breakIt) => {
  breakIt();
  await expect(simulateAll(50)).rejects.toThrow(complaint);
});
