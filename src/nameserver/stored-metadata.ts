import { GantryError } from "../model/errors.js";
import { Catalog, isClusterKey, keyOf } from "./catalog.js";
import { type Decision, Metadata } from "./metadata.js";
import { Serial } from "./serial.js";
import type { Store, StoreChange } from "./store.js";

/** Those who keep a copy of the metadata. */
export interface Mirrors {
  push(writes: StoreChange["writes"], revision: number): void;
  /** Resolves when those that are awake have applied all that was pushed, or after a short wait. */
  caughtUp(): Promise<void>;
}

/** The name server's own metadata, over its store. */
export class StoredMetadata extends Metadata {
  mirrors: Mirrors | undefined;
  /** Once set, every change is refused with it. */
  refusal: GantryError | undefined;
  /**
   * Replicated shards whose stored record has yet to be compared with what their copies know. It cannot change until
   * then: a store that is older than they are would give an epoch out twice.
   */
  readonly unchecked: Set<number> = new Set();
  private readonly store: Store;
  private readonly serial: Serial = new Serial();

  private constructor(store: Store) {
    super();
    this.store = store;
  }

  static async load(store: Store): Promise<StoredMetadata> {
    const metadata = new StoredMetadata(store);
    await metadata.list();
    for (const { id, replicas } of metadata.catalog.shards.values())
      if (replicas.length > 1) metadata.unchecked.add(id);
    return metadata;
  }

  async change<Result>(decide: (catalog: Catalog) => Decision<Result>): Promise<Result> {
    let written: StoreChange | undefined;
    const swap = (change: StoreChange): Promise<boolean> => this.commit((written = change));
    const result = await this.serial.run(() => this.decideUntilSwapped(decide, swap));
    if (written) await this.spread(written);
    return result;
  }

  /** A change that a mirror has decided. */
  async swap(change: StoreChange): Promise<boolean> {
    const swapped = await this.serial.run(async (): Promise<boolean> => {
      for (const [key, revision] of change.expected) if (this.catalog.revisionOf(key) !== revision) return false;
      return this.commit(change);
    });
    if (swapped) await this.spread(change);
    return swapped;
  }

  /** Rejects if another name server has taken over, and this one has yet to notice. */
  confirm(): Promise<void> {
    return this.store.confirm();
  }

  close(): Promise<void> {
    return this.serial.run((): Promise<void> => this.store.close());
  }

  private async list(): Promise<void> {
    const entries = await this.store.list();
    this.adopt(new Catalog(entries, this.store.revision));
  }

  private async commit(change: StoreChange): Promise<boolean> {
    if (this.refusal) throw this.refusal;
    for (const id of this.unchecked) {
      if (!change.writes.has(keyOf(this.catalog.shards.get(id)!))) continue;
      throw new GantryError("UNAVAILABLE", `The name server has yet to hear from the copies of shard ${id}.`, {
        hint: "Try again shortly.",
        retryable: true,
      });
    }
    const revision = await this.store.commit(change);
    if (revision === undefined) {
      await this.list();
      return false;
    }
    this.mirrors?.push(change.writes, revision);
    this.apply(change.writes, revision);
    return true;
  }

  /** A topic that was just created must be known at whichever broker is called next. A failover waits for nobody. */
  private async spread({ writes }: StoreChange): Promise<void> {
    if (![...writes.keys()].every(isClusterKey)) await this.mirrors?.caughtUp();
  }
}
