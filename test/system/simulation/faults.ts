// Injects faults into a cluster at random. Every fault ends by itself, and none takes more than the promises allow for.
import { shardDirectory } from "../../../src/server/data/data-directory.js";
import { readMark } from "../../../src/engine/log/segments/mark-file.js";
import { ShardDirectory } from "../../../src/engine/log/shard-directory.js";
import { baseOf, type Cluster } from "./cluster.js";
import { DATA, type Machine } from "./machine.js";
import type { World } from "./world.js";

/** The files that are written only while a log is truncated, or a snapshot is received or installed. */
const LOG_CHANGE_FILES = /\.torn|\.seed|installing/;

const SLOW_SYNC_MS = 150;

export class Faults {
  /** How often each kind has struck. */
  readonly counts: Record<string, number> = {};
  private readonly world: World;
  private readonly lasting: Promise<void>[] = [];
  /** A disk is being wiped or damaged. */
  private destroying = false;
  private active = true;

  constructor(
    private readonly cluster: Cluster,
    private readonly busyShard: number,
    private readonly burst: () => void,
  ) {
    this.world = cluster.world;
  }

  async run(strikes: number): Promise<void> {
    const { world, cluster } = this;
    const all = Object.entries(this.kinds());
    // Each seed draws on only some kinds, so that rare mixes come up often.
    const kinds = [world.pick(all), world.pick(all), ...all.filter(() => world.chance(0.3))];
    if (world.chance(0.5)) this.layAmbushes();
    for (let count = 0; count < strikes; count++) {
      await world.sleep(world.pick([20, 300, 1500, 3000]) * world.random());
      this.burst();
      await world.sleep(world.between(0, 8));
      const [name, strike] = world.pick(kinds);
      this.begin(name, strike);
      if (world.chance(0.5)) this.burst();
    }
    while (this.lasting.length > 0) await Promise.all(this.lasting.splice(0));
    // Replicas that have just come back are about to be truncated, sent a snapshot, or repaired.
    await world.sleep(500);
    this.active = false;
    while (this.lasting.length > 0) await Promise.all(this.lasting.splice(0));
    for (const machine of cluster.machines) machine.disk.clearFaults();
    for (const machine of cluster.machines) machine.start();
  }

  private kinds(): Record<string, () => Promise<void> | void> {
    const { world, cluster } = this;
    const { network, nameServer } = cluster;
    const pair = () => [this.victim().name, world.pick(cluster.machines).name].sort(() => world.random() - 0.5);
    return {
      "power cut": () => this.outage([this.victim()], "cutPower"),
      "several power cuts": () => this.outage([this.victim(), world.pick(cluster.machines)], "cutPower"),
      blackout: () => this.outage(cluster.machines, "cutPower"),
      kill: () => this.outage([this.victim()], "kill"),
      "clean stop": () => this.outage([this.victim()], "stop"),
      "name server down": () => this.outage([nameServer], world.pick(["kill", "cutPower"] as const)),
      "long absence": async () => {
        const machine = this.victim();
        machine.cutPower();
        await world.sleep(world.between(5000, 8000));
        machine.start();
      },
      freeze: () => {
        const { process } = world.chance(0.2) ? nameServer : this.victim();
        process?.freeze();
        return this.forAWhile(() => process?.thaw());
      },
      isolation: () => this.forAWhile(network.isolate(this.victim().name)),
      "cut off from brokers": () => {
        const brokers = cluster.brokers.map(({ name }) => name);
        return this.forAWhile(network.isolate(this.victim().name, brokers));
      },
      "cut off from the name server": () => this.forAWhile(network.isolate(this.victim().name, [nameServer.name])),
      "one-way partition": () => {
        const [source, target] = pair();
        return this.forAWhile(network.stall(({ from, to }) => from === source && to === target));
      },
      "late replies": () => {
        const late = world.pick(["swap", "change", "swapAnswer", "confirm", "welcome"]);
        return this.forAWhile(network.stall(({ step }) => step === late));
      },
      "broken links": () => {
        const how = world.pick(["reset", "one way", "both ways"] as const);
        for (let count = world.integer(1, 6); count > 0; count--) network.breakLink(how);
      },
      "slow disk": () => {
        const machine = world.chance(0.2) ? nameServer : this.victim();
        const { typicalSyncMs } = machine;
        if (typicalSyncMs >= SLOW_SYNC_MS) return undefined;
        machine.typicalSyncMs = SLOW_SYNC_MS;
        return this.forAWhile(() => (machine.typicalSyncMs = typicalSyncMs));
      },
      "hung disk": () => this.forAWhile(this.victim().hangDisk()),
      "failed sync": () => this.victim().disk.failNextSync(world.pick([/\.log$/, /\.log$/, /./])),
      "wiped disk": () => this.destroy((machine) => machine.wipe(), true),
      "flipped bits": () => this.destroy((machine) => this.flipBits(machine), false),
    };
  }

  private begin(name: string, strike: () => Promise<void> | void): void {
    this.world.note(`fault: ${name}`);
    this.counts[name] = (this.counts[name] ?? 0) + 1;
    const lasting = Promise.resolve(strike());
    this.lasting.push(lasting);
    this.world.spawn(lasting);
  }

  private victim(): Machine {
    return this.world.chance(0.5) ? this.cluster.leaderOf(this.busyShard) : this.world.pick(this.cluster.brokers);
  }

  /** Shorter than anyone's patience, about as long, or much longer. */
  private async forAWhile(end: () => void): Promise<void> {
    const [lowMs, highMs] = this.world.pick([
      [1, 300],
      [300, 2500],
      [2500, 4000],
      [4000, 7000],
    ]);
    await this.world.sleep(this.world.between(lowMs!, highMs!));
    end();
  }

  private async outage(machines: Machine[], how: "cutPower" | "kill" | "stop"): Promise<void> {
    const hit = async (machine: Machine) => {
      await machine[how]();
      await this.forAWhile(() => machine.start());
    };
    await Promise.all(machines.map(hit));
  }

  /** Cuts the power in the middle of a truncation, a snapshot transfer or a repair. */
  private layAmbushes(): void {
    const { world, cluster } = this;
    let left = 3;
    const ambush = (machine: Machine, during: string, chance: number) => {
      if (!this.active || left === 0 || !world.chance(chance)) return;
      left--;
      this.begin(`power cut during a ${during}`, async () => {
        await world.sleep(world.between(0, 6 * machine.typicalSyncMs));
        machine.cutPower();
        await world.sleep(world.between(1, 300));
        machine.start();
      });
    };
    for (const machine of cluster.brokers) {
      machine.onDiskChange = (path) =>
        LOG_CHANGE_FILES.test(path) && ambush(machine, path.includes(".torn") ? "cut" : "transfer", 0.1);
    }
    cluster.network.onDelivery = ({ method, to }) => method === "repair" && ambush(cluster.machine(to), "repair", 0.2);
  }

  /** Only while every replica is complete, and never the only replica of a shard. */
  private async destroy(harm: (machine: Machine) => Promise<void> | void, takesAll: boolean): Promise<void> {
    const { cluster, world } = this;
    const machine = this.victim();
    const holdsOnlyReplica =
      machine === cluster.nameServer || cluster.records.some((one) => one.single && one.leader === machine.name);
    if (this.destroying || (takesAll && holdsOnlyReplica)) return;
    for (let tries = 0; cluster.ailment(); tries++) {
      if (tries === 20) return;
      await world.sleep(100);
    }
    if (this.destroying) return;
    // Nothing tells when the last flipped bit has been found, so those are a seed's last loss.
    this.destroying = true;
    machine.cutPower();
    world.note(`${machine.name} is ${takesAll ? "wiped" : "damaged"}`);
    if (takesAll) this.counts.wipes = (this.counts.wipes ?? 0) + 1;
    await harm(machine);
    await this.forAWhile(() => machine.start());
    this.destroying = !takesAll;
  }

  private async flipBits(machine: Machine): Promise<void> {
    const { world, busyShard } = this;
    const { disk } = machine;
    const { mark } = await readMark(new ShardDirectory(disk, shardDirectory(DATA, busyShard), busyShard));
    for (let count = world.integer(1, 3); count > 0; count--) {
      const path = world.pick(machine.files(busyShard, world.pick([".log", ".log", ""])));
      if (!path) return;
      let bytes = disk.getFile(path).length;
      // Above the last mark, a flipped bit cannot be told from a write that the power cut tore.
      if (path.endsWith(".log")) bytes = Math.min(bytes, (mark?.syncedPosition ?? 0) - baseOf(path));
      if (bytes > 0)
        world.note(`a bit flips in ${path} at ${disk.flipBit(path, world.integer(0, bytes * 8 - 1)) >> 3}`);
    }
  }
}
