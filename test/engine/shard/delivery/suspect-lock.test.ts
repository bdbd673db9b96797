// Three shards agree on a subscription's suspect lock, over calls that are slow and may fail.
import { expect, test } from "vitest";
import type { FindShard } from "../../../../src/common/model/shard-api.js";
import { Background } from "../../../../src/engine/shard/background.js";
import { SuspectLock } from "../../../../src/engine/shard/delivery/dispatch/suspect-lock.js";
import { SuspectLocking } from "../../../../src/engine/shard/delivery/suspect-locking.js";
import type { TopicState } from "../../../../src/engine/state/topics.js";
import { ManualClock } from "../../../support/manual-clock.js";
import { seededRandom } from "../../../support/simulated-disk.js";

const IDS = [0, 1, 2];
const topic = { ownQueues: [0], definition: { queueShards: IDS } } as unknown as TopicState;
const subscription = { member: "", group: { settings: { name: "billing" } } };

function setUp(seed = 0) {
  const clock = new ManualClock();
  const random = seededRandom(seed);
  const network = { failureRate: 0, down: new Set<number>(), formatVersion: 2, calls: 0 };
  const hop = async (...ends: number[]) => {
    await new Promise<void>((resolve) => clock.after(1 + random() * 40, resolve));
    if (random() < network.failureRate || ends.some((id) => network.down.has(id))) throw new Error("cut");
  };
  const shards = IDS.map((id) => {
    const findShard = ((to: number) => ({
      async administer({ name }, _, request) {
        network.calls++;
        await hop(id, to);
        const { locking } = shards[to]!;
        const answer = name === "LockSuspects" ? locking.promise(request) : locking.endPromise(request.shard);
        return hop(id, to).then(() => answer);
      },
    })) as FindShard;
    const lock = new SuspectLock();
    const member = { suspectCount: 0, holdsLoneSuspect: false };
    /** Its one member takes the waiting suspects one at a time. Each is given by its limit. */
    const shard = {
      waiting: [] as number[],
      /** For each lone suspect that has ended, whether a crash would have been charged to it. */
      charges: [] as boolean[],
      lock,
      member,
      locking: undefined as unknown as SuspectLocking,
      view: { members: [member] },
      wake() {
        const [limit] = shard.waiting;
        const sinceMs = clock.monotonicMs();
        if (limit && member.suspectCount === 0 && lock.admits(topic, limit, sinceMs)) {
          Object.assign(member, { suspectCount: 1, holdsLoneSuspect: shard.waiting.shift() === 1 });
          clock.after(1 + random() * (random() < 0.1 ? 4000 : 200), () => shard.end(sinceMs));
        }
        if (lock.isWanted) shard.locking.acquire();
      },
      end(sinceMs: number) {
        const isCharged = lock.covers(topic, sinceMs, clock.monotonicMs());
        if (member.holdsLoneSuspect) shard.charges.push(isCharged);
        if (isCharged && network.formatVersion >= 2)
          expect(shards.filter((other) => other.member.suspectCount > 0 || other.endedAtMs > sinceMs)).toEqual([shard]);
        Object.assign(member, { suspectCount: 0, holdsLoneSuspect: false });
        shard.endedAtMs = clock.monotonicMs();
        shard.wake();
      },
      endedAtMs: 0,
      add(...limits: number[]) {
        shard.waiting.push(...limits);
        shard.wake();
      },
    };
    const deps = {
      ...{ clock, findShard, state: { shard: id }, logger: { debug() {} } },
      journal: { allowsFormat: (version: number) => version <= network.formatVersion },
      background: new Background(clock, (error) => expect.fail(String(error))),
    };
    shard.locking = new SuspectLocking(deps as never, topic, subscription as never, lock, () => shard as never);
    return shard;
  });
  return { clock, random, network, shards };
}

test.each([0, 0.1])("no suspect is leased beside one that may be charged, when %d of calls fail", async (rate) => {
  for (let seed = 0; seed < 25; seed++) {
    const { clock, random, network, shards } = setUp(seed);
    network.failureRate = rate;
    for (let step = 0; step < 20; step++) {
      shards[Math.floor(random() * 3)]!.add(random() < 0.6 ? 1 : 8);
      await clock.advance(Math.floor(random() * 300));
    }
    network.failureRate = 0;
    await clock.advance(120_000);
    expect(shards.flatMap(({ waiting }) => waiting)).toEqual([]);
    if (rate === 0) expect(shards.flatMap(({ charges }) => charges)).not.toContain(false);
    expect(clock.timerCount).toBe(0);
  }
});

test("suspects that may share a member need no call", () => {
  const { network, shards } = setUp();
  for (const shard of shards) shard.add(Infinity);
  expect([network.calls, ...shards.map(({ member }) => member.suspectCount)]).toEqual([0, 1, 1, 1]);
});

test("a shard that is cut off with the lock holds the others up for seconds, and no longer charges", async () => {
  const { clock, network, shards } = setUp();
  shards[0]!.add(...Array<number>(100).fill(1));
  await clock.advance(500);
  network.down.add(0);
  shards[1]!.add(8);
  expect(shards[1]!.waiting).toEqual([8]);
  await clock.advance(3000);
  expect([shards[1]!.waiting, shards[0]!.lock.isHeld(clock.monotonicMs())]).toEqual([[], false]);
});

test("while a shard is down, only suspects that must go out alone wait", async () => {
  const { clock, network, shards } = setUp();
  network.down.add(2);
  shards[0]!.add(1);
  shards[1]!.add(8, 8, 8);
  await clock.advance(20_000);
  expect(shards.map(({ waiting }) => waiting)).toEqual([[1], [], []]);
  network.down.clear();
  await clock.advance(10_000);
  expect(shards[0]!.charges).toEqual([true]);
});

test("the lock does not move until every shard can have noticed a lost member", async () => {
  const { clock, shards } = setUp();
  shards[1]!.lock.lostAtMs = clock.monotonicMs();
  shards[0]!.add(1);
  await clock.advance(499);
  expect(shards[0]!.waiting).toEqual([1]);
  await clock.advance(500);
  expect(shards[0]!.waiting).toEqual([]);
});

test("before the cluster's format allows the calls, a shard goes by its own suspects", async () => {
  const { clock, network, shards } = setUp();
  network.formatVersion = 1;
  shards[0]!.add(1);
  await clock.advance(10_000);
  expect([network.calls, shards[0]!.charges]).toEqual([0, [true]]);
});
