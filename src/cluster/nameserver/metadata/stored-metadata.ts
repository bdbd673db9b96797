/**
 * The active name server's metadata. Changes are stored one batch at a time, and reach the catalog and the mirrors only
 * once they are durable, in the order of their revisions.
 */
import { GantryError } from "../../../common/model/errors.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import { PART_BYTES } from "../../../common/model/cluster/sizes.js";
import { Catalog, isClusterKey, keyOf } from "../store/catalog.js";
import { type Decision, Metadata } from "./metadata.js";
import { toWireWrites, wireBytes } from "../store/store-change.js";
import { type Store, type StoreChange, WRITES_PER_CHANGE_MAX } from "../store/store.js";

/** The brokers and standby name servers that mirror the metadata. */
export interface Mirrors {
  push(writes: StoreChange["writes"], revision: number): void;
  /** Resolves when the responsive mirrors have applied all that was pushed, or after a short wait. */
  caughtUp(): Promise<void>;
}

interface WaitingSwap {
  readonly change: StoreChange;
  /** Set once this change has been stored in one batch with an earlier change. */
  swapped?: Promise<boolean>;
}

/** The name server's own metadata, over its store. */
export class StoredMetadata extends Metadata {
  mirrors: Mirrors | undefined;
  /** Once set, every change is refused with it. */
  refusal: GantryError | undefined;
  /**
   * Replicated shards whose stored record has not been compared with their replicas' reports yet. Such a record must
   * not change: a store that is older than the replicas would give an epoch out twice.
   */
  readonly unchecked: Set<number> = new Set();
  private readonly waiting: Set<WaitingSwap> = new Set();
  private readonly turns: Semaphore = new Semaphore(1);

  private constructor(private readonly store: Store) {
    super();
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
    const result = await this.inTurn(() => this.decideUntilSwapped(decide, swap));
    if (written) await this.awaitMirrors(written);
    return result;
  }

  /** A change that a mirror has decided. Those that wait together are stored together. */
  async swap(change: StoreChange): Promise<boolean> {
    const waiting: WaitingSwap = { change };
    this.waiting.add(waiting);
    const swapped = await this.inTurn((): Promise<boolean> => waiting.swapped ?? this.commitWaiting(waiting));
    if (swapped) await this.awaitMirrors(change);
    return swapped;
  }

  /** Rejects if another name server has taken over, and this one has yet to notice. */
  confirm(): Promise<void> {
    return this.store.confirm();
  }

  close(): Promise<void> {
    return this.inTurn((): Promise<void> => this.store.close());
  }

  /** Never starts within the call, so that swaps which arrive together are stored together. */
  private inTurn<Result>(task: () => Promise<Result>): Promise<Result> {
    return this.turns.run((): Promise<Result> => Promise.resolve().then(task));
  }

  /** Commits `first` together with the later waiting changes that neither depend on it nor would make it fail. */
  private commitWaiting(first: WaitingSwap): Promise<boolean> {
    const holds = ({ expected }: StoreChange): boolean =>
      [...expected].every(([key, revision]) => this.catalog.revisionOf(key) === revision);
    this.waiting.delete(first);
    if (!holds(first.change)) return Promise.resolve(false);
    const expected = new Map(first.change.expected);
    const writes = new Map(first.change.writes);
    const taken: WaitingSwap[] = [];
    let bytes = wireBytes(toWireWrites(writes));
    for (const later of this.unchecked.size === 0 ? this.waiting : []) {
      const { change } = later;
      bytes += wireBytes(toWireWrites(change.writes));
      if (writes.size + change.writes.size > WRITES_PER_CHANGE_MAX || bytes > PART_BYTES) break;
      if (!holds(change) || [...change.expected.keys()].some((key: string): boolean => writes.has(key))) continue;
      for (const [key, revision] of change.expected) expected.set(key, revision);
      for (const [key, value] of change.writes) writes.set(key, value);
      this.waiting.delete(later);
      taken.push(later);
    }
    const swapped = this.commit({ expected, writes });
    for (const later of taken) later.swapped = swapped;
    return swapped;
  }

  private async list(): Promise<void> {
    const entries = await this.store.list();
    this.adopt(new Catalog(entries, this.store.revision));
  }

  private async commit(change: StoreChange): Promise<boolean> {
    if (this.refusal) throw this.refusal;
    for (const id of this.unchecked) {
      if (!change.writes.has(keyOf(this.catalog.shards.get(id)!))) continue;
      throw new GantryError("UNAVAILABLE", `The name server has not heard yet from the replicas of shard ${id}.`, {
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

  /**
   * Waits for the mirrors, since a new topic must be known at whichever broker is called next. A failover does not
   * wait.
   */
  private async awaitMirrors({ writes }: StoreChange): Promise<void> {
    if (![...writes.keys()].every(isClusterKey)) await this.mirrors?.caughtUp();
  }
}
