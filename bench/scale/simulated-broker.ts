import { create } from "@bufbuild/protobuf";
import { type CopyReport, CopyReportSchema, Fitness } from "../../gen/gantry/peer/v1/registry_pb.js";
import { BrokerRecordSchema, type ShardRecord } from "../../gen/gantry/store/v1/metadata_pb.js";
import { systemClock } from "../../src/common/util/clock.js";
import { silentLogger as logger } from "../../src/common/util/logger.js";
import type { Network } from "../../src/common/model/cluster/network.js";
import { Catalog } from "../../src/cluster/nameserver/store/catalog.js";
import { MirroredMetadata, type MirrorOptions } from "../../src/cluster/nameserver/metadata/mirrored-metadata.js";
import { NameServer } from "../../src/cluster/nameserver/name-server.js";
import type { StoreChange } from "../../src/cluster/nameserver/store/store.js";

/** Receives every topic but keeps none, so that a hundred fit one process. It gives the digest of one that does. */
class ForgetfulMirror extends MirroredMetadata {
  private readonly fullMirror: MirroredMetadata;

  constructor(options: MirrorOptions, fullMirror: MirroredMetadata) {
    super(options);
    this.fullMirror = fullMirror;
  }

  protected override apply(writes: StoreChange["writes"], revision: number): void {
    super.apply(new Map([...writes].filter(([key]) => !key.startsWith("topics/"))), revision);
  }

  protected override adopt(catalog: Catalog): void {
    const entries = catalog.entries().filter(({ key }) => !key.startsWith("topics/"));
    const digest = (): Buffer => this.fullMirror.catalog.digest();
    super.adopt(Object.assign(new Catalog(entries, catalog.revision), { digest }));
  }
}

/** A broker as name servers see it: a real session, but no logs. Its replicas are always fit and caught up. */
export class SimulatedBroker {
  readonly mirror: MirroredMetadata;
  readonly nameServer: NameServer;
  private readonly name: string;
  /** Of the shards that it leads. */
  private readonly epochs: Map<number, number> = new Map();
  private readonly busy: Set<number> = new Set();
  private own: ShardRecord[] = [];
  private closed: boolean = false;

  constructor(number: number, addresses: string[], network: Network, fullMirror: SimulatedBroker | undefined) {
    const name = (this.name = `b${number}`);
    const place = { name, address: `${name}.invalid:1`, directoryId: name, zone: `z${number % 3}` };
    const options = {
      ...{ addresses, clusterId: "", broker: create(BrokerRecordSchema, place), network, clock: systemClock, logger },
      reports: (): CopyReport[] => this.own.map((record: ShardRecord): CopyReport => this.report(record)),
      refused: (error: Error): void => console.error(`${name}: ${error.message}`),
    };
    this.mirror = fullMirror ? new ForgetfulMirror(options, fullMirror.mirror) : new MirroredMetadata(options);
    this.nameServer = new NameServer(this.mirror, logger, () => Promise.resolve([]));
    this.nameServer.watchCluster((): void => this.review());
  }

  serves({ id, leader, epoch }: ShardRecord): boolean {
    return !this.closed && leader === this.name && this.epochs.get(id) === epoch;
  }

  close(): void {
    this.closed = true;
    this.mirror.close();
  }

  private report(record: ShardRecord): CopyReport {
    const { id: shard, epoch, version } = record;
    const serving = this.serves(record);
    return create(CopyReportSchema, { shard, broker: this.name, fitness: Fitness.FIT, epoch, version, serving });
  }

  private review(): void {
    this.own = [...this.mirror.catalog.shards.values()].filter(({ replicas }) => replicas.includes(this.name));
    for (const record of this.closed ? [] : this.own) {
      const step = record.leader === this.name && !this.busy.has(record.id) && this.lead(record);
      if (!step) continue;
      this.busy.add(record.id);
      const again = (): void => {
        this.busy.delete(record.id);
        this.review();
      };
      step.then(again, (): void => void setTimeout(again, 100));
    }
  }

  /** The next thing that a leader has to store, if there is one. */
  private lead(record: ShardRecord): Promise<unknown> | undefined {
    const { nameServer, name } = this;
    const { id, replicas, inSync, version } = record;
    if (!this.serves(record)) return nameServer.takeEpoch(id, name, 0).then(({ epoch }) => this.epochs.set(id, epoch));
    const live = replicas.filter((broker: string) => broker === name || nameServer.broker(broker)?.live);
    const isSame = live.length === inSync.length && live.every((broker: string) => inSync.includes(broker));
    return isSame || live.length < 2 ? undefined : nameServer.setInSync(id, version, live);
  }
}
