import { GantryError } from "../../../common/model/errors.js";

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
  /** The revision of the last change. Known once the store has been listed. */
  readonly revision: number;
  /** Every entry, as of one moment. */
  list(): Promise<StoreEntry[]>;
  /**
   * Makes the whole change durable and returns its keys' new revision, or changes nothing and returns undefined if an
   * expectation does not hold.
   */
  commit(change: StoreChange): Promise<number | undefined>;
  /** Replaces the store's content. If that is interrupted, the store either has its old content or refuses to list. */
  replace(values: ReadonlyMap<string, Uint8Array>, revision: number): Promise<void>;
  /** Rejects if another name server has taken the store over. */
  confirm(): Promise<void>;
  /** Waits for the changes under way. */
  close(): Promise<void>;
}

export const REBUILD_HINT = "If the store is lost or was restored from a backup, run: gantry metadata rebuild";

export function storeBehind(witness: string): GantryError {
  return new GantryError("DATA_DAMAGED", `The name server's metadata is older than what ${witness} has seen.`, {
    hint: `It elects nobody and changes nothing. ${REBUILD_HINT}`,
  });
}

/** Lists a damaged store as empty, for a caller that is about to replace its content. */
export function listUnlessDamaged(store: Store): Promise<StoreEntry[]> {
  return store.list().catch((caught: unknown): StoreEntry[] => {
    if (caught instanceof GantryError && caught.code === "DATA_DAMAGED") return [];
    throw caught;
  });
}
