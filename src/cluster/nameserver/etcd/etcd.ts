import type { MessageInitShape } from "@bufbuild/protobuf";
import type {
  KeyValue,
  LeaseState,
  RangeRequestSchema,
  RangeResponse,
  TxnRequestSchema,
  TxnResponse,
} from "../../../../gen/etcd/etcd_pb.js";

/** etcd's defaults for --max-txn-ops and --max-request-bytes. */
export const ETCD_LIMITS = { operations: 128, requestBytes: 1.5 * 1024 * 1024 } as const;

const PAGE_KEYS = 1000;

export type EtcdTransaction = MessageInitShape<typeof TxnRequestSchema>;

export interface KeyRange {
  readonly key: string;
  readonly end: string;
}

export interface WatchListener {
  changed(): void;
  /** The watch broke, or its start revision has been compacted. Changes may have been missed. */
  ended(): void;
}

/**
 * An etcd cluster, handed in so that a simulation can stand in for it. A call may be made more than once, at several
 * members, before it is answered. Failures are GantryErrors; those that are not retryable are etcd's refusals.
 */
export interface Etcd {
  range(request: MessageInitShape<typeof RangeRequestSchema>): Promise<RangeResponse>;
  transact(request: EtcdTransaction): Promise<TxnResponse>;
  grant(seconds: number): Promise<LeaseState>;
  renew(lease: bigint): Promise<LeaseState>;
  revoke(lease: bigint): Promise<void>;
  /** Returns the function that ends the watch. */
  watch(range: KeyRange, startRevision: bigint, listener: WatchListener): () => void;
  close(): void;
}

/** All the keys that begin with `folder` and a slash. */
export function keysUnder(folder: string): KeyRange {
  return { key: `${folder}/`, end: `${folder}0` };
}

/** Reads a range page by page, as of one revision: by default the latest. */
export async function listKeys(
  etcd: Etcd,
  range: KeyRange,
  revision: bigint = 0n,
): Promise<{ entries: KeyValue[]; revision: bigint }> {
  const entries: KeyValue[] = [];
  for (let { key } = range; ; key = `${entries.at(-1)!.key}\0`) {
    const page = await etcd.range({ key, end: range.end, limit: BigInt(PAGE_KEYS), revision });
    revision ||= page.header!.revision;
    entries.push(...page.entries);
    if (!page.more) return { entries, revision };
  }
}
