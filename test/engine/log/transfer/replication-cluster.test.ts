import { join } from "node:path";
import { expect, test } from "vitest";
import { SimulatedDisk, seededRandom } from "../../../support/simulated-disk.js";
import { cut, expectSameFiles, snapshotTarget, segmentFiles, sharedEnd } from "./replication-harness.js";
import {
  ALL,
  files,
  getFile,
  idOf,
  KiB,
  open,
  type Opened,
  type Place,
  range,
  realPlace,
  record,
  setFile,
  settle,
  simulatedPlace,
  START,
  verify,
} from "../harness.js";

const SEED_COUNT = Number(process.env.GANTRY_SEEDS ?? 16);

interface Entry {
  id: number;
  position: number;
}

/** One replica, and what it must be found to hold after a crash. */
class Replica {
  opened!: Opened;
  /** Every record since position 0, removed or not. */
  entries: Entry[] = [];
  /** No crash may leave the log shorter. */
  safeEnd = 0;
  /** Nor longer. */
  farthestEnd = Infinity;
  /** While a snapshot is being installed: what the log may have become instead, unless it is empty. */
  installing: { entries: Entry[]; end: number } | undefined;

  constructor(
    public place: Place,
    private readonly segmentBytes: number,
  ) {}

  get store() {
    return this.opened.store;
  }

  get isOff() {
    return this.place.disk instanceof SimulatedDisk && this.place.disk.isOff;
  }

  async open() {
    this.opened = await open(this.place, { segmentBytes: this.segmentBytes });
    const { store, installing } = this;
    const end = store.endPosition;
    expect(store.damage).toEqual([]);
    if (installing && (end === 0 || store.snapshotPosition === installing.end)) {
      expect([0, installing.end]).toContain(end);
      [this.entries, this.safeEnd] = [installing.entries, end];
    }
    expect(end).toBeGreaterThanOrEqual(this.safeEnd);
    expect(end).toBeLessThanOrEqual(this.farthestEnd);
    [this.installing, this.safeEnd, this.farthestEnd] = [undefined, end, Infinity];
    this.entries = this.entries.filter(({ position }) => position < end);
    store.listen({ synced: (position) => (this.safeEnd = position), failed: () => undefined });
    await this.expectIndexed();
  }

  async expectIndexed() {
    const segments = this.store.segments();
    const live = this.entries.filter(({ position }) =>
      segments.some(({ base, end }) => base <= position && position < end),
    );
    const found = await this.store.scan(ALL, START, Infinity);
    expect(found.map(({ major, position }) => `${major}@${position}`).join()).toBe(
      live.map(({ id, position }) => `${id}@${position}`).join(),
    );
  }
}

/** Drives three replicas as replication would, with a power cut at any disk call. */
class Cluster {
  readonly counts = { cuts: 0, transfers: 0, powerCuts: 0 };
  private leader: Replica;
  private epoch = 1;
  private lastId = 0;
  /** The replicas that hold all that is committed. One of them leads. */
  private inSync: Replica[];
  private committedEnd = 0;
  private healing = false;

  constructor(
    private readonly replicas: Replica[],
    private readonly random: () => number,
  ) {
    this.leader = replicas[0]!;
    this.inSync = replicas.slice(0, 2);
  }

  async run(stepCount: number) {
    for (const replica of this.replicas) {
      await replica.open();
      await setFile(replica.place, join(replica.place.directory, "copy"), Buffer.from("the broker's"));
    }
    for (let step = 0; step < stepCount; step++) await this.survive(() => this.step());
    this.healing = true;
    for (const { place } of this.replicas) if (place.disk instanceof SimulatedDisk) place.disk.cutAtOperation(Infinity);
    await this.survive(() => Promise.resolve());
    await this.lead(1);
    for (const replica of this.followers()) await this.follow(replica, Infinity);
    await this.compare();
  }

  private below(limit: number) {
    return Math.floor(this.random() * limit);
  }

  private pick<T>(items: T[]) {
    return items[this.below(items.length)]!;
  }

  private followers() {
    return this.replicas.filter((replica) => replica !== this.leader);
  }

  private doom({ place: { disk } }: Replica, chance: number, withinCalls: number) {
    if (this.healing || !(disk instanceof SimulatedDisk)) return;
    if (this.random() < chance) disk.cutAtOperation(1 + this.below(withinCalls));
  }

  private async step() {
    const choice = this.below(20);
    this.doom(this.pick(this.replicas), 0.1, 30);
    if (choice < 7) await this.lead(1 + this.below(8));
    else if (choice < 13) await this.follow(this.pick(this.followers()), 1 + this.below(4));
    else if (choice < 15) this.elect();
    else if (choice < 18) await this.commit();
    else this.pick(this.replicas).opened.clock.fire();
  }

  private elect() {
    this.leader = this.pick(this.inSync);
    this.epoch++;
  }

  private async survive(work: () => Promise<void>) {
    const unlessOff = (caught: unknown) => {
      if ((caught as Error).name === "AssertionError" || !this.replicas.some((replica) => replica.isOff)) throw caught;
    };
    await work().catch(unlessOff);
    for (let replica; (replica = this.replicas.find((other) => other.isOff));) {
      await settle();
      this.counts.powerCuts++;
      replica.place = { ...replica.place, disk: (replica.place.disk as SimulatedDisk).powerCut() };
      this.doom(replica, 0.2, 60);
      await replica.open().catch(unlessOff);
      if (replica === this.leader) this.elect();
    }
  }

  private async lead(appendCount: number) {
    const { store, entries, opened } = this.leader;
    for (let count = 0; count < appendCount; count++) {
      const records = range(1 + this.below(3)).map(() => {
        // Some end just short of a unit's edge, so that padding follows.
        const toEdge = 8192 - (store.endPosition % 8192) - 16 - this.below(18);
        const size = this.pick([this.below(300), this.below(300), this.below(3000), this.below(20_000), toEdge]);
        return record(++this.lastId, Math.max(4, size));
      });
      for (const [at, { position }] of store.append(records, this.epoch).entries()) {
        entries.push({ id: idOf(records[at]!), position });
      }
      if (this.random() < 0.6) await opened.synced();
    }
  }

  private async follow(replica: Replica, readCount: number) {
    const leader = this.leader.store;
    const shared = sharedEnd(leader, replica.store);
    if (shared < replica.store.endPosition) {
      expect(shared).toBeGreaterThanOrEqual(this.inSync.includes(replica) ? this.committedEnd : 0);
      await replica.store.close();
      replica.safeEnd = shared;
      this.doom(replica, 0.4, 70);
      await cut(replica.place, shared);
      replica.farthestEnd = shared;
      this.counts.cuts++;
      this.doom(replica, 0.3, 1);
      await replica.open();
    }
    for (let count = 0; count < readCount && replica.store.endPosition < leader.endPosition; count++) {
      const bytes = await leader.readRaw(replica.store.endPosition, this.pick([1, 5 * KiB, 40 * KiB, 1024 * KiB]));
      expect(bytes).not.toBe("damaged");
      if (typeof bytes === "string") await this.transferSnapshot(replica);
      else {
        this.doom(replica, 0.1, 8);
        for (const { record, ref } of replica.store.appendRaw(bytes)) {
          replica.entries.push({ id: idOf(record), position: ref.position });
        }
        if (replica.store.endPosition <= this.committedEnd && this.random() < 0.2) {
          await replica.store.saveSnapshot(replica.store.endPosition, new Map());
        }
      }
    }
  }

  private async transferSnapshot(replica: Replica) {
    const { store, entries } = this.leader;
    const end = store.snapshotPosition;
    this.doom(replica, 0.2, 40);
    const target = await snapshotTarget(replica.place);
    try {
      for await (const chunk of store.snapshotTransfer()) await target.write(chunk);
      await replica.store.close();
    } catch (caught) {
      await target.abandon();
      throw caught;
    }
    replica.installing = { entries: entries.filter(({ position }) => position < end), end };
    this.doom(replica, 0.4, 50);
    await target.install();
    [replica.safeEnd, replica.farthestEnd] = [end, end];
    this.counts.transfers++;
    this.doom(replica, 0.3, 1);
    await replica.open();
  }

  private async commit() {
    // Mostly the same replicas, so that the other falls behind what is removed.
    const members = this.random() < 0.6 ? this.inSync : [this.leader, this.pick(this.followers())];
    await this.lead(1);
    for (const replica of members) if (replica !== this.leader) await this.follow(replica, 1000);
    for (const replica of members) await replica.opened.synced();
    [this.inSync, this.committedEnd] = [members, this.leader.store.endPosition];
    for (const { store, opened } of members) {
      expect(store.endPosition).toBe(this.committedEnd);
      store.markCommitted(this.committedEnd);
      for (let count = this.below(3); count > 0; count--) await opened.snapshot();
      for (const { base, removable } of store.segments()) {
        if (removable && this.random() < 0.6) await store.removeSegment(base);
      }
    }
  }

  private async compare() {
    const { leader, replicas } = this;
    const basesOf = ({ store }: Replica) => store.segments().map(({ base }) => base);
    const everywhere = (base: number) => replicas.every((replica) => basesOf(replica).includes(base));
    const gone = replicas.map((replica) => basesOf(replica).filter((base) => !everywhere(base)));
    for (const [index, replica] of replicas.entries()) {
      expect(replica.entries).toEqual(leader.entries);
      expect(replica.store.epochStarts()).toEqual(leader.store.epochStarts());
      await replica.opened.synced();
      await replica.opened.snapshot();
      await replica.opened.snapshot();
      for (const base of gone[index]!) await replica.store.removeSegment(base);
      await replica.expectIndexed();
      await replica.store.close();
    }
    const expected = await segmentFiles(leader.place);
    for (const { place } of replicas) {
      expectSameFiles(await segmentFiles(place), expected);
      expect((await verify(place)).findings.filter(({ severity }) => severity === "lost")).toEqual([]);
      expect(String(await getFile(place, join(place.directory, "copy")))).toBe("the broker's");
      expect(await files(place, ".seed.tmp")).toEqual([]);
      expect((await files(place, ".torn")).length).toBeLessThanOrEqual(9);
    }
  }
}

async function runCluster(seed: number, stepCount: number, newPlace: (index: number) => Place) {
  const replicas = [16, 40, 96].map((size, index) => new Replica(newPlace(index), size * KiB));
  const cluster = new Cluster(replicas, seededRandom(seed));
  await cluster.run(stepCount);
  return cluster.counts;
}

test(
  "replicas end identical after promotions, cuts, snapshot transfers and power cuts",
  { timeout: SEED_COUNT * 4000 },
  async () => {
    const totals = { cuts: 0, transfers: 0, powerCuts: 0 };
    for (const seed of range(SEED_COUNT)) {
      const counts = await runCluster(seed, 40, (index) => simulatedPlace(seed * 3 + index)).catch((cause: unknown) => {
        throw new Error(`Seed ${seed} failed`, { cause });
      });
      for (const name of ["cuts", "transfers", "powerCuts"] as const) totals[name] += counts[name];
    }
    for (const count of Object.values(totals)) expect(count).toBeGreaterThan(SEED_COUNT / 3);
  },
);

test("replicas on real files end identical", { timeout: 60_000 }, async () => {
  const { cuts, transfers } = await runCluster(0, 30, realPlace);
  expect(Math.min(cuts, transfers)).toBeGreaterThan(0);
});
