import type { ClusterRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";

/** These settings are in the store, so that every node uses the same values. 0 means no limit, or never. */
export interface ClusterSettings {
  readonly copyBytesPerSecond: number;
  readonly replaceAfterMs: number;
  readonly rebalanceAfterMs: number;
}

export function settingsOf(cluster: ClusterRecord | undefined): ClusterSettings {
  return {
    copyBytesPerSecond: cluster?.copyBytesPerSecond ?? 64 * 1024 * 1024,
    replaceAfterMs: cluster?.replaceAfterMs ?? 10 * 60_000,
    rebalanceAfterMs: cluster?.rebalanceAfterMs ?? 10_000,
  };
}
