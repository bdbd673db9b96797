import { SPILL } from "../../../src/engine/shard/failures/failure-spill.js";
import { FAILURE_BYTES } from "../../../src/engine/state/groups/queue-progress.js";
import { check } from "../../support/checker.js";
import { AtomicSteps } from "./atomic-steps.js";
import { Cluster, type ClusterOptions } from "./cluster.js";
import { Faults } from "./faults.js";
import { PatternConsumer } from "./pattern-consumer.js";
import { Rebalancing } from "./rebalancing.js";
import { Workload } from "./workload.js";
import { World } from "./world.js";

/** What shows that a run got somewhere, by the line that is logged for it. */
const MILESTONES = {
  failovers: "A shard has a new leader",
  cuts: "cut a tail that the leader does not have",
  transfers: "started afresh from its leader's snapshot",
  repairs: "Damage was repaired",
  "set changes": "The in-sync set has changed",
  pauses: "takes no calls until it has a second replica",
  reopenings: "A shard has failed and will be reopened",
  "follower reads": "A follower served a read",
  "failure pages": "Spilled a page of failures",
};

/** With these, a handful of failures fill several pages, and a page is loaded in parts. */
const EAGER_SPILL: typeof SPILL = {
  kept: { least: 2, perQueue: 0, most: 2, whenScarce: 2 },
  pageBytesMax: 4 * FAILURE_BYTES,
  pageFailuresMin: 1,
  reviewFailures: 2,
  soonMs: 10,
  loadFailuresMin: 1,
};

export interface SeedOptions {
  /** Default: the seed decides. */
  strikes?: number;
  /** Adds a keyed topic that is rebalanced meanwhile. */
  rebalances?: boolean;
  /** Adds a pipeline whose handlers emit, transactions of several messages, and a consumer of a pattern. */
  atomic?: boolean;
  /** Leaves the verdict to what clients saw. */
  checkerOnly?: boolean;
  newCluster?: (world: World, options: ClusterOptions) => Cluster;
  /** More faults, which run beside the usual ones. */
  beside?: () => Promise<void>;
  print?: (line: string) => void;
}

export interface SeedReport {
  fingerprint: number;
  counts: Record<string, number>;
}

/** Runs one seed, and throws if the cluster breaks a promise or does not recover. */
export function simulate(seed: number, options: SeedOptions = {}): Promise<SeedReport> {
  const hasOutages = seed % 2 === 0;
  const usual = { ...SPILL };
  if (hasOutages) Object.assign(SPILL, EAGER_SPILL);
  return run(seed, options, hasOutages).finally(() => Object.assign(SPILL, usual));
}

function run(seed: number, options: SeedOptions, hasOutages: boolean): Promise<SeedReport> {
  const world = new World(seed, options.print);
  return world.run(async () => {
    const { newCluster = (...given) => new Cluster(...given) } = options;
    const cluster = newCluster(world, {
      brokers: world.pick([3, 3, 3, 3, 3, 3, 2, 4]),
      combined: world.chance(0.25),
      segmentBytes: world.pick([8, 16, 16, 32]) * 1024,
    });
    cluster.network.typicalDelayMs = world.pick([0.2, 1, 4]);
    for (const machine of cluster.machines) machine.typicalSyncMs = world.pick([0.5, 2, 8]);
    await cluster.start();
    cluster.guarding = !options.checkerOnly;
    cluster.guard();

    const busyShard = world.pick(cluster.records).id;
    const workload = new Workload(cluster, busyShard, hasOutages);
    await workload.start();
    const atomic = options.atomic ? new AtomicSteps(cluster, workload) : undefined;
    await atomic?.start();
    const pattern = options.atomic ? new PatternConsumer(cluster, workload) : undefined;
    await pattern?.start();
    const rebalancing = options.rebalances ? new Rebalancing(cluster, workload, atomic?.emitToOutputs) : undefined;
    await rebalancing?.start();
    if (atomic && rebalancing) atomic.otherTarget = () => rebalancing.topic;
    const faults = new Faults(cluster, busyShard, () => workload.burst());
    const strikes = options.strikes ?? world.integer(2, 8);
    workload.client.lostReplyChance = strikes > 0 ? 0.02 : 0;
    if (strikes === 0) await world.sleep(5000);
    await Promise.all([faults.run(strikes), options.beside?.()]);

    world.note("faults have stopped");
    await cluster.healthy();
    await atomic?.stop();
    await rebalancing?.finish();
    await atomic?.finish(rebalancing?.refs ?? []);
    await pattern?.finish();
    await workload.finish();
    await cluster.converged();
    workload.noteLateFailover();
    const { history } = workload;
    for (const { id } of cluster.records) {
      for (const [name, digest] of cluster.digests(id)) history.replica(`shard ${id}`, name, digest);
    }
    const violations = check(history).map(({ rule, detail }) => `${rule}: ${detail}`);
    if (violations.length > 0) throw new Error(violations.join("\n"));

    const counts: Record<string, number> = {
      ...faults.counts,
      ...rebalancing?.counts,
      ...atomic?.counts,
      ...pattern?.counts,
      swaps: countSwaps(cluster),
    };
    for (const [name, text] of Object.entries(MILESTONES)) counts[name] = cluster.count(text);
    counts["dead letters"] = history.groups.get("billing")!.deadLetters.size;
    counts["confirmed sends"] = history.operations.filter(
      ({ send, outcome }) => send && outcome === "succeeded",
    ).length;
    counts["simulated seconds"] = Math.round(world.nowMs / 1000);
    return { fingerprint: world.fingerprint, counts };
  });
}

/** How often one change both dropped a follower and took a learner in. */
function countSwaps({ logs }: Cluster): number {
  const sets = new Map<unknown, string[]>();
  return logs.filter(({ fields: { shard, inSync } }) => {
    if (!Array.isArray(inSync)) return false;
    const before = sets.get(shard) ?? [];
    sets.set(shard, inSync);
    return before.some((name) => !inSync.includes(name)) && inSync.some((name) => !before.includes(name));
  }).length;
}

/** "7" or "1-500". */
export function parseSeeds(text: string): number[] {
  const [, from, to = from] = /^(\d+)(?:-(\d+))?$/.exec(text) ?? [];
  if (from === undefined || Number(to) < Number(from)) throw new Error(`Seeds are given as 7 or 1-500, not "${text}".`);
  return Array.from({ length: Number(to) - Number(from) + 1 }, (_, index) => Number(from) + index);
}

export function addCounts(totals: Record<string, number>, counts: Record<string, number>): void {
  for (const [name, count] of Object.entries(counts)) totals[name] = (totals[name] ?? 0) + count;
}
