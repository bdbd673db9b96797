// A cluster that grows, shrinks and is restarted broker by broker, under load and the usual faults.
import type { ClusterChanges } from "../../../src/cluster/nameserver/placement/cluster-changes.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { check } from "../../support/checker.js";
import { Cluster } from "./cluster.js";
import { Faults } from "./faults.js";
import type { Machine } from "./machine.js";
import type { SeedOptions, SeedReport } from "./simulate.js";
import { Workload } from "./workload.js";
import { World } from "./world.js";

const BROKERS_MAX = 5;
const PATIENCE_MS = 120_000;

const MILESTONES = {
  handovers: "A shard was handed over",
  failovers: "A shard has a new leader",
  deletions: "A replica that has moved away was deleted",
  transfers: "started afresh from its leader's snapshot",
};

/** Does what an operator would, and keeps trying while the name server is away. */
export class Operator {
  readonly counts: Record<string, number> = {};
  private joined = 0;

  constructor(private readonly cluster: Cluster) {}

  async ask<T>(order: (changes: ClusterChanges) => Promise<T>): Promise<T> {
    const { world, machines } = this.cluster;
    for (; ; await world.sleep(100)) {
      const { roles, process } = world.pick(machines);
      if (!roles || !process) continue;
      const answer = await new Promise<{ value: T } | Error | undefined>((resolve) => {
        world.after(3000, () => resolve(undefined));
        process.schedule(0, () => void order(roles.nameServer.changes).then((value) => resolve({ value }), resolve));
      });
      if (answer && "value" in answer) return answer.value;
      // The broker that was asked may not have heard the latest.
      const mayPass = answer instanceof GantryError && (answer.retryable || answer.code !== "INTERNAL");
      if (answer && !mayPass) throw answer;
    }
  }

  async join(zone?: string): Promise<Machine> {
    const machine = this.cluster.add(`new${++this.joined}`, { zone });
    this.cluster.brokers.push(machine);
    machine.start();
    const isKnown = () => this.cluster.nameServer.roles?.nameServer.broker(machine.name);
    await this.cluster.world.until(`${machine.name} to join`, isKnown, PATIENCE_MS);
    return machine;
  }

  holds({ name }: Machine): number[] {
    return this.cluster.records.filter(({ replicas }) => replicas.includes(name)).map(({ id }) => id);
  }

  drained(machine: Machine): Promise<void> {
    const what = () => `${machine.name} to be drained of ${JSON.stringify(this.cluster.records)}`;
    return this.cluster.world.until(what, () => this.holds(machine).length === 0, PATIENCE_MS, 50);
  }

  async remove(machine: Machine): Promise<void> {
    await this.ask((changes) => changes.drain(machine.name));
    await this.drained(machine);
    await this.ask((changes) => changes.remove(machine.name));
    this.cluster.brokers.splice(this.cluster.brokers.indexOf(machine), 1);
  }

  /** Resolves once no move is under way, and every replica that has moved away is deleted. */
  async atRest(): Promise<void> {
    const { cluster } = this;
    const names = cluster.brokers.map(({ name }) => name);
    const unrest = () => {
      for (const { id, single, replicas, successor, former } of cluster.records) {
        if (replicas.length !== (single ? 1 : Math.min(3, names.length))) return `shard ${id} is on ${replicas.join()}`;
        if (successor) return `shard ${id} is yet to be handed to ${successor}`;
        const keeper = cluster.brokers.find(
          (one) => former.includes(one.name) || (!replicas.includes(one.name) && one.hasFolder(id)),
        );
        if (keeper) return `${keeper.name} still has shard ${id}`;
      }
      return cluster.ailment();
    };
    await cluster.world.until(
      () => `rest, but ${unrest()}`,
      () => !unrest(),
      PATIENCE_MS,
      50,
    );
  }

  async improvise(steps: number): Promise<void> {
    const { cluster } = this;
    const { world, brokers } = cluster;
    const kinds: Record<string, (machine: Machine) => Promise<unknown>> = {
      joins: () => this.join(world.pick([undefined, "east", "west"])),
      removals: (machine) => this.remove(machine),
      "drains undone": async ({ name }) => {
        await this.ask((changes) => changes.drain(name));
        await world.sleep(world.pick([50, 300, 2000]) * world.random());
        await this.ask((changes) => changes.undrain(name));
      },
      "rolling restarts": async () => {
        for (const machine of [...brokers]) {
          await machine.leave();
          await world.sleep(world.between(0, 300));
          machine.start();
          await world.sleep(world.between(0, 1000));
        }
      },
    };
    for (let step = 0; step < steps; step++) {
      await world.sleep(world.between(0, 2000));
      const possible = Object.keys(kinds).filter((kind) =>
        kind === "joins" ? brokers.length < BROKERS_MAX : kind === "rolling restarts" || brokers.length > 1,
      );
      const [kind, machine] = [world.pick(possible), world.pick(brokers)];
      world.note(`operator: ${kind}, ${machine.name}`);
      this.counts[kind] = (this.counts[kind] ?? 0) + 1;
      await kinds[kind]!(machine);
    }
  }
}

/** Runs one seed, and throws if the cluster breaks a promise or does not come to rest. */
export function simulateChanges(seed: number, options: SeedOptions = {}): Promise<SeedReport> {
  const world = new World(seed, options.print);
  return world.run(async () => {
    const cluster = new Cluster(world, { brokers: world.pick([1, 2, 3, 3, 4]), combined: world.chance(0.3) });
    cluster.network.typicalDelayMs = world.pick([0.2, 1, 4]);
    await cluster.start();
    cluster.guard();
    const operator = new Operator(cluster);
    const settings = {
      copyBytesPerSecond: world.pick([0, 64 * 1024, 1024 * 1024]),
      replaceAfterMs: world.pick([1000, 4000, 600_000]),
      rebalanceAfterMs: world.pick([500, 3000]),
    };
    await operator.ask((changes) => changes.configure(settings));

    const busyShard = world.pick(cluster.records).id;
    const workload = new Workload(cluster, busyShard);
    await workload.start();
    // While replicas move, any disk may hold the only one.
    const faults = Object.assign(new Faults(cluster, busyShard, () => workload.burst()), { destroying: true });
    const strikes = options.strikes ?? world.integer(0, 5);
    await Promise.all([faults.run(strikes), operator.improvise(world.integer(1, 4))]);

    world.note("faults and changes have stopped");
    await operator.atRest();
    await workload.finish();
    await operator.atRest();
    await cluster.converged();
    workload.noteLateFailover();
    const violations = check(workload.history).map(({ rule, detail }) => `${rule}: ${detail}`);
    if (violations.length > 0) throw new Error(violations.join("\n"));

    const counts: Record<string, number> = { ...operator.counts, faults: strikes };
    for (const [name, text] of Object.entries(MILESTONES)) counts[name] = cluster.count(text);
    counts["single shards moved"] = cluster.records.filter(({ single, hadCopies }) => single && hadCopies).length;
    return { fingerprint: world.fingerprint, counts };
  });
}
