import { expect, test } from "vitest";
import { ResponseBacklog } from "../../../src/common/rpc/server/response-backlog.js";
import { ManualClock } from "../../support/manual-clock.js";

function setUp() {
  const clock = new ManualClock();
  const backlog = new ResponseBacklog(clock, { movingBytes: 10_000, crowdedBytes: 30_000, allBytes: 40_000 });
  const events: string[] = [];
  backlog.onRoom(() => events.push("room"));
  const open = (name: string) => {
    const account = backlog.open({
      resume: () => events.push(`resume ${name}`),
      abort: ({ code }) => {
        events.push(`${code} ${name}`);
        account.close();
      },
    });
    return account;
  };
  return { clock, backlog, events, open };
}

test("room comes back when responses leave, or when their stream closes", () => {
  const { backlog, events, open } = setUp();
  const [a, b] = [open("a"), open("b")];
  a.add(6000);
  b.add(6000);
  expect(backlog.hasRoom).toBe(false);
  a.sent(6000);
  a.add(6000);
  b.close();
  b.sent(6000);
  expect([events, backlog.bytes]).toEqual([["room", "room"], 6000]);
});

test("a stalled stream stops counting against the others, and is not ended while there is memory", async () => {
  const { clock, backlog, events, open } = setUp();
  const stalled = open("stalled");
  stalled.add(20_000);
  await clock.advance(60_000);
  expect([events, backlog.stalledBytes, stalled.hasRoom, open("new").hasRoom]).toEqual([["room"], 20_000, false, true]);
  stalled.sent(20_000);
  await clock.advance(1000);
  expect([backlog.bytes, backlog.stalledBytes, clock.timerCount]).toEqual([0, 0, 0]);
});

test("when stalled streams crowd the memory, prompt ones go on, and only the longest stalled is ended", async () => {
  const { clock, backlog, events, open } = setUp();
  const [prompt, fresh, slow] = [open("prompt"), open("fresh"), open("slow")];
  prompt.add(1000);
  prompt.sent(1000);
  slow.add(3000);
  for (const name of ["first", "second", "third"]) {
    open(name).add(10_000);
    await clock.advance(300);
  }
  expect([backlog.hasRoom, prompt.hasRoom, fresh.hasRoom]).toEqual([true, true, false]);
  events.length = 0;
  await clock.advance(8000);
  slow.sent(1000);
  await clock.advance(60_000);
  expect([events, fresh.hasRoom]).toEqual([["BROKER_BUSY first", "resume fresh"], true]);
});

test("a stream is not ended while it takes parts of a response, or while nobody waits for its room", async () => {
  const { clock, events, open } = setUp();
  const [slow, stuck] = [open("slow"), open("stuck")];
  slow.add(20_000);
  stuck.add(12_000);
  await clock.advance(120_000);
  slow.progressed();
  expect(events).toEqual(["room"]);
  expect(open("fresh").hasRoom).toBe(false);
  await clock.advance(1000);
  expect(events).toEqual(["room", "BROKER_BUSY stuck", "resume fresh"]);
});
