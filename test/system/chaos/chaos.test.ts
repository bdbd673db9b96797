// Three machines, each with a broker and a member of etcd, and two with a name server, under the mixed load and one
// or two faults at a time. It needs root:
//   npm run chaos                                    # six kinds of fault, once each
//   CHAOS_MINUTES=30 CHAOS_SEED=7 npm run chaos      # every kind, in a seeded order
import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it, onTestFinished } from "vitest";
import { ProcessCluster } from "../../cluster/process-cluster.js";
import { Trial } from "../../cluster/trial.js";
import { ATOMIC_WORKLOADS } from "../crash/atomic-workloads.js";
import { seededRandom } from "../crash/recording.js";
import { WORKLOADS } from "../crash/workloads.js";
import { PROJECT_ROOT } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { FAULTS, SOLITARY } from "./faults.js";
import { makeMachines, NAME_SERVERS } from "./machine.js";

const MINUTES = Number(process.env.CHAOS_MINUTES ?? 0);
const SEED = Number(process.env.CHAOS_SEED ?? 1);
/** In memory that only this run sees, so that it goes with the run. */
const ROOT = "/run/chaos";
const LOGS = join(PROJECT_ROOT, "chaos-logs");
const JUMP_SECONDS = MINUTES > 0 ? 60 : 5;
/** A message that a fast clock enqueued may be seen this much later, and still be before its time. */
const LONGEST_DELAY_MS = 6000;

const note = (text: string) => process.stderr.write(`${new Date().toISOString()} ${text}\n`);

/** The kinds of fault in each round. */
function* rounds(random: (below: number) => number): Generator<string[]> {
  const kinds = Object.keys(FAULTS);
  if (MINUTES === 0)
    return yield* [kinds.slice(0, 1), kinds.slice(1, 2), [kinds[2]!, kinds[4]!], [kinds[3]!, kinds[5]!]];
  for (const endMs = Date.now() + MINUTES * 60_000; Date.now() < endMs;) {
    const drawn = Array.from({ length: random(3) === 0 ? 2 : 1 }, () => kinds[random(kinds.length)]!);
    yield drawn.some((kind) => SOLITARY.includes(kind)) ? drawn.slice(0, 1) : drawn;
  }
}

describeWith(["root", "etcd", "ip", "nft", "faketime"], "chaos", () => {
  it("keeps every promise, and recovers from every fault", { timeout: (MINUTES + 15) * 60_000 }, async () => {
    const random = seededRandom(SEED);
    mkdirSync(LOGS, { recursive: true });
    const machines = makeMachines(ROOT, LOGS);
    const services = machines.flatMap((machine) => machine.services);
    onTestFinished(async () => void (await Promise.all(services.map((service) => service.kill()))));
    for (const service of services) await service.start();
    const cluster = ProcessCluster.of(
      join(ROOT, "unused"),
      machines[0]!.nameServer!,
      machines.map(({ broker }) => broker),
    );
    await cluster.inSync();

    const allowances = new Set<{ untilMs: number }>();
    const fastestClock = () =>
      Date.now() + ([...allowances].some(({ untilMs }) => Date.now() < untilMs) ? JUMP_SECONDS * 1000 : 0);
    const allowEarly = () => {
      const allowance = { untilMs: Infinity };
      allowances.add(allowance);
      return () => void (allowance.untilMs = Date.now() + LONGEST_DELAY_MS);
    };
    const trial = await Trial.on(cluster, NAME_SERVERS.join(), [...WORKLOADS, ...ATOMIC_WORKLOADS], {
      pauseMs: MINUTES > 0 ? 300 : 100,
      nowMs: fastestClock,
    });
    const { recording } = trial;

    const counts: Record<string, number> = {};
    for (const kinds of rounds(random)) {
      const first = random(machines.length);
      const heals: (() => unknown)[] = [];
      for (const [index, kind] of kinds.entries()) {
        const victim = machines[(first + index) % machines.length]!;
        const others = machines.filter((machine) => machine !== victim);
        note(`${kind}: ${victim.name}`);
        counts[kind] = (counts[kind] ?? 0) + 1;
        heals.push(await FAULTS[kind]!({ victim, others, id: `fault${index}`, jumpSeconds: JUMP_SECONDS, allowEarly }));
        await sleep(MINUTES > 0 ? 500 + random(10_000) : 4000 / kinds.length);
      }
      for (const heal of heals) await heal();
      note("healed");
      // Now and then the next fault meets a cluster that is still catching up.
      await Promise.all(
        services
          .filter(({ name }) => !name.startsWith("etcd"))
          .map(({ process }) => process.waitFor("stdout", /listening on/)),
      );
      if (random(4) > 0) await cluster.inSync();
      await trial.progress(2);
      expect(machines.flatMap(({ crashes }) => crashes)).toEqual([]);
    }

    note(`Faults: ${JSON.stringify(counts)}`);
    await trial.judge(["DISK_FULL", "EARLIER_SEND_FAILED"]).finally(() => {
      const { operations, leases } = recording.history;
      note(
        `Judged ${operations.length} operations and ${leases.length} deliveries; ${recording.errors.length} ended in an error.`,
      );
    });
    expect(machines.flatMap(({ crashes }) => crashes)).toEqual([]);
  });
});
