/** The catalog, and the only way to change it: decide, then compare-and-swap where it is stored. */
import { GantryError, invariant } from "../../../common/model/errors.js";
import { Catalog, encodeItem, type Item, keyOf } from "../store/catalog.js";
import { type StoreChange, WRITES_PER_CHANGE_MAX } from "../store/store.js";

/** One atomic change, and what its caller gets once it is durable. */
export interface Decision<Result> {
  readonly result: Result;
  readonly remove?: readonly Item[];
  readonly put?: readonly Item[];
  /** Items that must not have changed meanwhile, beside those written. */
  readonly rely?: readonly Item[];
}

export interface NameServerInfo {
  readonly address: string;
  readonly active: boolean;
  /** The newest version of the protocol between nodes that it speaks. */
  readonly protocol: number;
}

/** Keeps a copy of the catalog, and hears of each change before the watchers do. */
export interface CatalogFollower {
  applied(writes: StoreChange["writes"], revision: number): void;
  adopted(catalog: Catalog): void;
}

const TRIES_MAX = 1000;

function toStoreChange(catalog: Catalog, { remove = [], put = [], rely = [] }: Decision<unknown>): StoreChange {
  const writes = new Map<string, Uint8Array | undefined>();
  for (const item of remove) writes.set(keyOf(item), undefined);
  for (const item of put) writes.set(keyOf(item), encodeItem(item));
  invariant(writes.size <= WRITES_PER_CHANGE_MAX, "a change is too large", { writes: writes.size });
  return {
    writes,
    expected: new Map([...writes.keys(), ...rely.map(keyOf)].map((key) => [key, catalog.revisionOf(key)])),
  };
}

export abstract class Metadata {
  catalog: Catalog = new Catalog([]);
  /** The running name servers that share etcd. Empty if the metadata is in a file. */
  nameServers: readonly NameServerInfo[] = [];
  follower: CatalogFollower | undefined;
  private readonly watchers: Set<(keys: readonly string[]) => void> = new Set();

  /** The catalog is a copy that has lost its source, and so may be out of date. */
  isStale(): boolean {
    return false;
  }

  /** `decide` runs again, on a fresh catalog, if another writer got there first. */
  abstract change<Result>(decide: (catalog: Catalog) => Decision<Result>): Promise<Result>;

  /** Tells of the keys that may have changed. Returns the function that ends the watch. */
  watch(changed: (keys: readonly string[]) => void): () => void {
    this.watchers.add(changed);
    return (): void => void this.watchers.delete(changed);
  }

  /** When `swap` resolves, the catalog must contain the change, or the conflicting changes that made it fail. */
  protected async decideUntilSwapped<Result>(
    decide: (catalog: Catalog) => Decision<Result>,
    swap: (change: StoreChange) => Promise<boolean>,
  ): Promise<Result> {
    for (let tries = 0; tries < TRIES_MAX; tries++) {
      const decision = decide(this.catalog);
      const change = toStoreChange(this.catalog, decision);
      if (change.writes.size === 0 || (await swap(change))) return decision.result;
    }
    throw new GantryError("BROKER_BUSY", "Others keep changing the same metadata.", {
      hint: "Try again.",
      retryable: true,
    });
  }

  /** The last listing is no evidence that a name server is still active, once nobody is there to correct it. */
  protected withNoneActive(): NameServerInfo[] {
    return this.nameServers.map((one: NameServerInfo): NameServerInfo => ({ ...one, active: false }));
  }

  protected apply(writes: StoreChange["writes"], revision: number): void {
    this.catalog.apply(writes, revision);
    this.follower?.applied(writes, revision);
    this.announce([...writes.keys()]);
  }

  protected adopt(catalog: Catalog): void {
    const before = this.catalog.keys();
    this.catalog = catalog;
    this.follower?.adopted(catalog);
    this.announce([...new Set([...before, ...this.catalog.keys()])]);
  }

  protected announce(keys: readonly string[]): void {
    for (const watcher of [...this.watchers]) watcher(keys);
  }
}
