/**
 * The changes to brokers and shards that operators and brokers request. Placement then acts on what is stored. A
 * request is written even if it seems to change nothing, since only the write proves that this node's catalog is up to
 * date.
 */
import type { BrokerRecord, ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { type Catalog, keyOf } from "../store/catalog.js";
import { type ClusterSettings, settingsOf } from "../metadata/cluster-settings.js";
import { type ForceOrder, type Forcing, planForcing } from "./forced-leader.js";
import type { Decision, Metadata } from "../metadata/metadata.js";
import { raiseCeiling } from "./offset-ceiling.js";
import { changeShard, newShard, nextShardId, without } from "./shard-records.js";

/** Beyond this many, removed brokers that are down are forgotten, the oldest first. */
const REMOVED_KEPT = 100;

function brokerNamed({ brokers }: Catalog, name: string): BrokerRecord {
  const broker = brokers.get(name);
  if (broker) return broker;
  throw new GantryError("BROKER_NOT_FOUND", `There is no broker ${quote(name)}.`, {
    hint: "See the brokers with: gantry cluster status",
  });
}

export class ClusterChanges {
  constructor(private readonly metadata: Metadata) {}

  get settings(): ClusterSettings {
    return settingsOf(this.metadata.catalog.cluster);
  }

  configure(settings: Partial<ClusterSettings>): Promise<void> {
    return this.metadata.change(({ cluster }: Catalog): Decision<void> => {
      return { result: undefined, put: [{ ...cluster!, ...settings }] };
    });
  }

  drain(name: string): Promise<void> {
    return this.metadata.change((catalog: Catalog): Decision<void> => {
      const broker = brokerNamed(catalog, name);
      const other = [...catalog.brokers.values()].find((one) => one !== broker && !one.draining);
      if (other) return { result: undefined, put: [{ ...broker, draining: true }], rely: [other] };
      throw new GantryError("CLUSTER_CONFLICT", `No other broker could take what broker ${quote(name)} holds.`, {
        hint: "Add one first, with: gantry broker",
      });
    });
  }

  undrain(name: string): Promise<void> {
    return this.metadata.change((catalog: Catalog): Decision<void> => {
      const broker = brokerNamed(catalog, name);
      return { result: undefined, put: [{ ...broker, draining: false, removed: false }] };
    });
  }

  remove(name: string): Promise<void> {
    return this.metadata.change((catalog: Catalog): Decision<void> => {
      const broker = brokerNamed(catalog, name);
      if (!broker.draining || [...catalog.shards.values()].some(({ replicas }) => replicas.includes(name))) {
        throw new GantryError("CLUSTER_CONFLICT", `Broker ${quote(name)} is not drained.`, {
          hint: `Move its replicas away first, with: gantry cluster drain ${name}`,
        });
      }
      const forgettable = [...catalog.brokers.values()]
        .filter(({ removed, live }: BrokerRecord): boolean => removed && !live)
        .sort((a, b) => catalog.revisionOf(keyOf(a)) - catalog.revisionOf(keyOf(b)));
      const remove = forgettable.length >= REMOVED_KEPT ? forgettable.slice(0, 2) : [];
      return { result: undefined, put: [{ ...broker, removed: true }], remove };
    });
  }

  /**
   * Gives a broker with several cores one more shard to lead. False if the cluster has enough for every broker to lead
   * as many as this one has cores.
   */
  addShardForCore(name: string, cores: number): Promise<boolean> {
    return this.metadata.change((catalog: Catalog): Decision<boolean> => {
      const brokers = [...catalog.brokers.values()].filter(({ draining }) => !draining);
      const shards = [...catalog.shards.values()].filter(({ single }) => !single);
      const broker = brokerNamed(catalog, name);
      if (broker.draining || shards.length >= brokers.length * cores) return { result: false };
      return { result: true, put: [newShard(nextShardId(catalog), name, false)], rely: [broker] };
    });
  }

  /** Changes nothing without `acceptedEpoch`, which says that the operator has seen what is lost as of that epoch. */
  force(order: ForceOrder, acceptedEpoch?: number): Promise<Forcing> {
    const { shard: id, broker } = order;
    return this.metadata.change((catalog: Catalog): Decision<Forcing> => {
      if (broker !== "") brokerNamed(catalog, broker);
      const result = planForcing(catalog, order);
      if (acceptedEpoch === undefined) return { result };
      if (acceptedEpoch !== result.before.epoch) {
        throw new GantryError(
          "CLUSTER_CONFLICT",
          `Shard ${id} is in epoch ${result.before.epoch}, not ${acceptedEpoch}.`,
          {
            hint: "Ask again what would be lost.",
          },
        );
      }
      return { result, put: [result.after], rely: [brokerNamed(catalog, result.after.leader)] };
    });
  }

  /** For a leader whose offsets near the shard's ceiling. False if its epoch is over. */
  raiseCeiling(id: number, epoch: number, highestOffset: number): Promise<boolean> {
    return this.metadata.change((catalog: Catalog): Decision<boolean> =>
      raiseCeiling(catalog, id, epoch, highestOffset),
    );
  }

  /** For a leader that has stopped serving. False if its epoch is over, or the successor is not in sync. */
  handOver(id: number, broker: string, epoch: number, successor: string): Promise<boolean> {
    return this.metadata.change(({ shards }: Catalog): Decision<boolean> => {
      const record = shards.get(id)!;
      if (record.leader !== broker || record.epoch !== epoch || !record.inSync.includes(successor))
        return { result: false };
      return { result: true, put: [{ ...changeShard(record, { leader: successor }), handedOver: true }] };
    });
  }

  /** The broker has deleted the replica that was taken from it. */
  confirmDeleted(id: number, broker: string): Promise<void> {
    return this.metadata.change(({ shards }: Catalog): Decision<void> => {
      const record: ShardRecord = shards.get(id)!;
      const put = record.former.includes(broker)
        ? [changeShard(record, { former: without(record.former, broker) })]
        : [];
      return { result: undefined, put };
    });
  }
}
