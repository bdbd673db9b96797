import { expect, it } from "vitest";
import { CreditSink } from "../../../src/cluster/routing/credit-sink.js";
import { FairBudget } from "../../../src/cluster/routing/fair-budget.js";
import type { ResponseStream } from "../../../src/cluster/routing/response-stream.js";
import { PullBudget, RemoteShares } from "../../../src/cluster/routing/pull-budget.js";
import { seededRandom } from "../../support/simulated-disk.js";

const KIB = 1024;

/** Shards, the wires to them and a client, whose steps run in a random order. Each wire keeps its own order. */
async function run(seed: number, isFair: boolean) {
  const random = seededRandom(seed);
  const pick = <T>(choices: T[]) => choices[Math.floor(random() * choices.length)];
  const max = { messages: pick([1, 2, 5, 100]), bytes: pick([1, 300 * KIB, 1024 * KIB, 8192 * KIB]) };
  const wires: (() => void)[][] = [];
  const wire = () => wires[wires.push([]) - 1];
  const timers = wire();
  const clock = {
    monotonicMs: () => 0,
    wallMs: () => 0,
    after(_: number, action: () => void) {
      let live = true;
      timers.push(() => live && action());
      return { cancel: () => void (live = false) };
    },
  };
  const client = { messages: 0, bytes: 0, received: 0, full: false, onRoom: () => {} };
  const reading = wire();
  const responses = {
    hasRoom: () => !client.full,
    onRoom: (listener) => (client.onRoom = listener),
    write(response: Buffer) {
      const { shard, sizes } = JSON.parse(response.toString());
      for (const size of sizes) {
        if (client.messages >= max.messages || client.bytes >= max.bytes) throw new Error(`Over budget, seed ${seed}`);
        client.messages++;
        client.bytes += size;
        client.received++;
        shards[shard].acks.push(() => {
          client.messages--;
          client.bytes -= size;
          shards[shard].sink.refund(1, size);
          shards[shard].sink.wake();
        });
      }
      if (client.full || random() > 0.1) return;
      client.full = true;
      reading.push(() => ((client.full = false), client.onRoom()));
    },
  } as unknown as ResponseStream;
  const remoteShares = Object.assign(new RemoteShares(), { count: pick([1, 10_000]) });
  const budget = isFair
    ? new FairBudget(max, responses, remoteShares, { concurrency: pick([0, 1, 4]) }, clock)
    : new PullBudget(max, responses, remoteShares);

  let total = 0;
  const shards = Array.from({ length: pick([1, 2, 3, 5]) }, (_, shard) => {
    const share = budget.addShare({ ...responses });
    const remote = (share.isRemote = random() < 0.7);
    const [there, back, acks, arrivals] = [wire(), wire(), wire(), wire()];
    const over = (line: (() => void)[], step: () => void) => void (remote ? line.push(step) : step());
    const account = { report: (report) => over(back, () => budget.report(share, report)), changed() {}, end() {} };
    const sink = new CreditSink(
      account,
      clock,
      (sent) => [Buffer.from(JSON.stringify(sent))],
      () => remote || !client.full,
    );
    share.holder = {
      grant: (amount) => over(there, () => sink.grant(amount)),
      recall: () => over(there, () => sink.recall()),
    };
    const backlog: number[] = [];
    const handOut = () => {
      const sizes: number[] = [];
      while (backlog.length > 0 && sink.roomMessages() > 0) sink.charge(1, sizes[sizes.push(backlog.shift()!) - 1]);
      if (backlog.length > 0) sink.starved();
      if (sizes.length > 0) sink.deliver({ shard, sizes } as never);
    };
    sink.wake = () => queueMicrotask(handOut);
    for (let burst = pick([0, 1, 4]); burst > 0; burst--) {
      const sizes = Array.from({ length: pick([1, 3, 12]) }, () => pick([0, 100, 200 * KIB, 3000 * KIB]));
      total += sizes.length;
      arrivals.push(() => (backlog.push(...sizes), sink.wake()));
    }
    return { sink, acks };
  });

  budget.start();
  for (let steps = 0; ; steps++) {
    for (let turn = 0; turn < 8; turn++) await Promise.resolve();
    const busy = wires.filter((line) => line.length > 0);
    if (busy.length === 0) break;
    if (steps > 50 + 30 * total) throw new Error(`It does not come to rest, seed ${seed}`);
    pick(busy).shift()!();
  }
  expect({ seed, received: client.received }).toEqual({ seed, received: total });
}

it.each(["one topic", "many topics"])(
  "shards of %s stay under a pull's budget, deliver everything and fall silent",
  async (kind) => {
    for (let seed = 1; seed <= 1000; seed++) await run(seed, kind === "many topics");
  },
);
