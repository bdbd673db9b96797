import { invariant } from "../model/errors.js";
import { Catalog, encodeItem, type Item, keyOf } from "./catalog.js";
import { Serial } from "./serial.js";
import { type Store, WRITES_PER_CHANGE_MAX } from "./store.js";

/** One atomic change, and what its caller gets once it is durable. */
export interface Decision<Result> {
  readonly result: Result;
  readonly remove?: readonly Item[];
  readonly put?: readonly Item[];
  /** Items that must not have changed meanwhile, beside those written. */
  readonly rely?: readonly Item[];
}

/** The catalog, and the only way to change it: decide, compare-and-swap in the store, then apply. */
export class Metadata {
  catalog: Catalog;
  private readonly store: Store;
  private readonly serial: Serial = new Serial();

  private constructor(store: Store, catalog: Catalog) {
    this.store = store;
    this.catalog = catalog;
  }

  static async load(store: Store): Promise<Metadata> {
    return new Metadata(store, new Catalog(await store.list()));
  }

  /** `decide` runs again, on a fresh catalog, if another writer of the store got there first. */
  change<Result>(decide: (catalog: Catalog) => Decision<Result>): Promise<Result> {
    return this.serial.run(async (): Promise<Result> => {
      for (;;) {
        const decision = decide(this.catalog);
        if (await this.commit(decision)) return decision.result;
        this.catalog = new Catalog(await this.store.list());
      }
    });
  }

  private async commit({ remove = [], put = [], rely = [] }: Decision<unknown>): Promise<boolean> {
    const items = new Map<string, Item | undefined>();
    for (const item of remove) items.set(keyOf(item), undefined);
    for (const item of put) items.set(keyOf(item), item);
    if (items.size === 0) return true;
    invariant(items.size <= WRITES_PER_CHANGE_MAX, "a change is too large", { writes: items.size });
    const expected = new Map<string, number>();
    const writes = new Map<string, Uint8Array | undefined>();
    for (const key of [...items.keys(), ...rely.map(keyOf)]) expected.set(key, this.catalog.revisionOf(key));
    for (const [key, item] of items) writes.set(key, item && encodeItem(item));
    const revision = await this.store.commit({ expected, writes });
    if (revision === undefined) return false;
    for (const [key, item] of items) this.catalog.set(key, item, revision);
    return true;
  }

  close(): Promise<void> {
    return this.serial.run((): Promise<void> => this.store.close());
  }
}
