export interface StoreEntry {
  readonly key: string;
  readonly value: Uint8Array;
  /** Changes whenever the key is written. */
  readonly revision: number;
}

export interface StoreChange {
  /** The revision that each of these keys must still have; 0 means absent. */
  readonly expected: ReadonlyMap<string, number>;
  /** The new value of each key; undefined deletes it. */
  readonly writes: ReadonlyMap<string, Uint8Array | undefined>;
}

/** Callers keep a change this small, so that it fits one transaction of etcd. */
export const WRITES_PER_CHANGE_MAX = 50;

/** Where the name server's metadata lasts: keys and values, with compare-and-swap. */
export interface Store {
  /** Every entry, as of one moment. */
  list(): Promise<StoreEntry[]>;
  /**
   * Makes the whole change durable and returns its keys' new revision, or changes nothing and returns undefined if an
   * expectation does not hold.
   */
  commit(change: StoreChange): Promise<number | undefined>;
  /** Waits for the changes under way. */
  close(): Promise<void>;
}
