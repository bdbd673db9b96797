/**
 * How many replicas a shard should have. The number is stored with the cluster, so that a name server that starts without
 * --replicas goes on with it, and deletes no replica.
 */
import type { ClusterRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { Catalog } from "../store/catalog.js";

const REPLICAS = 3;

/** `given` is the name server's own setting. Where none is given or stored, the shards keep what they have. */
export function replicaCount(catalog: Catalog, given: number | undefined): number {
  let count = REPLICAS;
  for (const { replicas } of catalog.shards.values())
    count = Math.max(count, replicas.filter((name: string): boolean => !catalog.brokers.get(name)?.draining).length);
  return given ?? catalog.cluster?.replicas ?? count;
}

/** The cluster's record with the new count, or nothing if the count is stored already. */
export function recordReplicaCount(catalog: Catalog, replicas: number): ClusterRecord[] {
  const { cluster } = catalog;
  return cluster && cluster.replicas !== replicas && catalog.allowsFormat(2) ? [{ ...cluster, replicas }] : [];
}
