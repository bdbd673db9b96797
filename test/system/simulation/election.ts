// A simulated cluster with three name servers on etcd, and the faults that change the active one.
import { fromBinary } from "@bufbuild/protobuf";
import { type ShardRecord, ShardRecordSchema } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { startElectedNameServerRole } from "../../../src/server/node/roles/name-server.js";
import { EtcdElection } from "../../../src/cluster/nameserver/etcd/etcd-election.js";
import { decodeValue } from "../../../src/cluster/nameserver/etcd/etcd-values.js";
import { Cluster, type ClusterOptions } from "./cluster.js";
import { SimulatedEtcd } from "./election-etcd.js";
import type { Machine } from "./machine.js";
import type { World } from "./world.js";

export class ElectedCluster extends Cluster {
  readonly etcd: SimulatedEtcd;
  readonly nameServers: Machine[];
  private decoded = { revision: 0n, records: [] as ShardRecord[] };

  constructor(world: World, options: ClusterOptions = {}) {
    super(world, { ...options, combined: false });
    this.etcd = new SimulatedEtcd(world);
    this.nameServers = [this.nameServer, this.add("ns2"), this.add("ns3")];
    for (const machine of this.nameServers) {
      machine.options.start = (role) => {
        const etcd = this.etcd.connect(machine.name, machine.process!);
        const election = new EtcdElection({ etcd, prefix: "", address: machine.name, clock: role.clock });
        return startElectedNameServerRole({ ...role, election });
      };
    }
    // They have to learn of the third.
    for (const { options } of this.brokers) options.nameServer = "ns,ns2";
  }

  override get machines(): Machine[] {
    return [...this.nameServers, ...this.brokers];
  }

  /** As etcd has them. */
  override get records(): ShardRecord[] {
    const { revision, keys } = this.etcd;
    if (this.decoded.revision !== revision) {
      const stored = [...keys.values()].filter(({ key }) => key.startsWith("/metadata/shards/"));
      const records = stored.map((entry) => fromBinary(ShardRecordSchema, decodeValue(entry, "entry").value));
      this.decoded = { revision, records: records.sort((a, b) => a.id - b.id) };
    }
    return this.decoded.records;
  }

  /** The one that etcd names. */
  get active(): Machine | undefined {
    const entry = this.etcd.keys.get("/election/active");
    return entry && this.machine(decodeValue(entry, "candidate").address);
  }

  override ailment(): string | undefined {
    const { active, nameServers } = this;
    const acting = nameServers.filter(({ roles }) => roles?.registry);
    if (acting.length !== 1 || acting[0] !== active) return `${acting.length} name servers are active`;
    const astray = this.brokers.find(
      ({ roles }) => roles?.nameServer.nameServers().find((one) => one.active)?.address !== active!.name,
    );
    return astray ? `${astray.name} has not found ${active!.name}` : super.ailment();
  }

  /** Each begins a fault, and returns what ends it. None affects a broker. */
  strikes(): Record<string, (active: Machine) => Promise<() => void> | (() => void)> {
    const { etcd, network } = this;
    const cutOff = ({ name }: Machine) => (etcd.cutOff.add(name), () => void etcd.cutOff.delete(name));
    return {
      stopped: async (active) => (await active.stop(), () => active.start()),
      killed: (active) => (active.kill(), () => active.start()),
      "without power": (active) => (active.cutPower(), () => active.start()),
      frozen: ({ process }) => (process?.freeze(), () => process?.thaw()),
      "cut off from etcd": cutOff,
      "cut off from everything": (active) => {
        const ends = [cutOff(active), network.isolate(active.name)];
        return () => ends.forEach((end) => end());
      },
      "robbed of its lease": () => (etcd.revoke(etcd.keys.get("/election/active")?.lease ?? -1n), () => undefined),
      "left without a quorum": () => (etcd.setQuorum(false), () => etcd.setQuorum(true)),
    };
  }

  /** Injects faults into the active name server several times, beside whatever else goes wrong. */
  async unsettle(): Promise<void> {
    const { world, etcd } = this;
    etcd.repeatChance = 0.1;
    for (let count = world.integer(1, 3); count > 0; count--) {
      await world.sleep(world.between(0, 2000));
      const [name, strike] = world.pick(Object.entries(this.strikes()));
      const victim = this.active ?? world.pick(this.nameServers);
      world.note(`fault: ${victim.name} is ${name}`);
      const end = await strike(victim);
      await world.sleep(world.pick([300, 3500, 9000]) * world.between(0.5, 1));
      end();
      if (world.chance(0.3)) etcd.breakWatches();
    }
    etcd.repeatChance = 0;
  }
}
