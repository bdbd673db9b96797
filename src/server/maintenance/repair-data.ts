// Repairs the data directory of a stopped lone broker. The files that it removes are kept in a folder `repair-TIME`.
import { copyFile, link } from "node:fs/promises";
import { basename, dirname, join, relative, resolve } from "node:path";
import { ReplicaMark } from "../../cluster/replica/replica-mark.js";
import { systemClock as clock } from "../../common/util/clock.js";
import { GantryError } from "../../common/model/errors.js";
import { silentLogger } from "../../common/util/logger.js";
import { Catalog } from "../../cluster/nameserver/store/catalog.js";
import { openFileStore, readMetadataFile } from "../../cluster/nameserver/store/file-store.js";
import { markedLoss } from "../../engine/shard/accepted-loss.js";
import { repairShard } from "../../engine/offline/repair-shard.js";
import type { HeldDefinitions } from "../../engine/shard/shard-engine.js";
import { verifyShard } from "../../engine/offline/verify-shard.js";
import { lockDirectory } from "../../engine/log/disk/directory-lock.js";
import { type Disk, type DiskFile, isAbsent, withFile } from "../../engine/log/disk/disk.js";
import { nodeDisk } from "../../engine/log/disk/node-disk.js";
import { ReserveFile } from "../../engine/log/disk/reserve-file.js";
import { explainDiskError, quotePath } from "../../engine/log/disk/storage-errors.js";
import { identityPath, listShardIds, metadataPath, readIdentity, shardDirectory } from "../data/data-directory.js";
import type { DataReport } from "./verify-data.js";

export interface RepairReport {
  /** A sentence for each step. */
  readonly done: string[];
  /** The damage that it could not repair. */
  readonly left: string[];
  /** Absent if no file was removed. */
  keptIn?: string;
}

class Repair {
  readonly report: RepairReport = { done: [], left: [] };
  private readonly folder: string;
  private readonly kept: Set<string> = new Set();

  constructor(
    private readonly disk: Disk,
    private readonly found: DataReport,
  ) {
    this.folder = join(found.data, `repair-${new Date().toISOString().replace(/[:.]/g, "-")}`);
  }

  async run(): Promise<void> {
    const { disk, found, report } = this;
    const { data } = found;
    const isDamaged = (path: string): boolean =>
      found.findings.some(({ severity, file }) => severity === "damage" && (file === path || dirname(file) === path));
    if (isDamaged(identityPath(data))) {
      await this.keep(identityPath(data));
      await disk.remove(identityPath(data));
      report.done.push("Took the identity file out. The next start writes a new one.");
    }
    const identity = await readIdentity(disk, data);
    if (isDamaged(metadataPath(data))) await this.repairMetadata(identity);
    const metadata = await readMetadataFile(disk, metadataPath(data));
    const catalog = new Catalog([...(metadata?.entries.values() ?? [])]);
    const present = await listShardIds(disk, data);
    for (const id of new Set([...present, ...found.missingShards])) {
      const directory = shardDirectory(data, id);
      if (!isDamaged(directory)) continue;
      const mark = new ReplicaMark(disk, directory, identity?.clusterId ?? catalog.cluster?.id ?? "");
      await mark.read().catch((caught: unknown): void => {
        // With no identity and no metadata, the mark's cluster cannot be checked.
        if (identity || catalog.cluster || !mark.replicated) throw caught;
      });
      if (mark.replicated || (catalog.shards.get(id)?.replicas.length ?? 1) > 1) {
        report.left.push(
          `Shard ${id} has other replicas. Start the broker, and it is repaired from them with nothing lost.`,
        );
        continue;
      }
      await disk.makeDirectory(directory);
      const verified = await verifyShard({ disk, directory, id });
      // A backup has no marks, but a shard with single routing has no other replicas. Any other unmarked replica may be
      // one that is still being transferred here.
      const isRestoredSingle = verified.single && (await markedLoss(disk, directory)) !== undefined;
      if (identity?.joined && !mark.isComplete && !isRestoredSingle) {
        report.left.push(
          `Shard ${id} may have other replicas. Start the broker, and it is repaired from them with nothing lost. ` +
            "If it has none, stop the broker after that, and run this again.",
        );
        continue;
      }
      if (found.missingShards.includes(id)) report.done.push(`Started shard ${id} afresh. Its messages are lost.`);
      await repairShard({
        ...{ disk, clock, directory, id, known: definitionsOn(catalog, id) },
        report: { ...verified, mayReuseOffsets: verified.mayReuseOffsets || verified.records === 0 },
        keep: (path: string) => this.keep(path),
        did: (text: string) => void report.done.push(text),
      });
    }
  }

  private async repairMetadata(identity: { clusterId: string; broker: string } | undefined): Promise<void> {
    const { disk, report } = this;
    const path = metadataPath(this.found.data);
    if (identity?.broker === "")
      return void report.left.push("A name server's metadata comes back from its brokers or from a backup.");
    // The directory may be that of a `gantry broker`, which has no metadata file.
    if (!identity && (await disk.size(path).then(() => false, isAbsent))) return;
    await this.keep(path);
    const entries = [...((await readMetadataFile(disk, path))?.entries.values() ?? [])];
    const clusterId = new Catalog(entries).cluster?.id;
    if (identity && clusterId && clusterId !== identity.clusterId) await disk.remove(path);
    // The first change rewrites the file.
    const store = await openFileStore(disk, path, silentLogger);
    await store.commit({ expected: new Map(), writes: new Map() });
    await store.close();
    report.done.push("Kept what is intact of the metadata. The next start rebuilds the rest from the shards.");
  }

  /**
   * Keeps the file in the repair's folder. A hard link takes no space, but the last segment will be written to, so it
   * is copied.
   */
  private async keep(path: string): Promise<void> {
    const { disk } = this;
    if (this.kept.has(path)) return;
    this.kept.add(path);
    if (await disk.size(path).then(() => false, isAbsent)) return;
    const target = join(this.folder, relative(this.found.data, path));
    await disk.makeDirectory(dirname(target));
    const copy = async (): Promise<void> => {
      await copyFile(path, target);
      await withFile(disk, target, "durable", (file: DiskFile) => file.sync());
    };
    const lastSegment = (await disk.list(dirname(path))).filter((name) => name.endsWith(".log")).at(-1);
    await (basename(path) === lastSegment ? copy() : link(path, target).catch(copy));
    await disk.syncDirectory(dirname(target));
    this.report.keptIn = this.folder;
  }
}

function definitionsOn({ topics, groups }: Catalog, shard: number): HeldDefinitions {
  const own = [...topics.values()].filter(({ queueShards }) => queueShards.includes(shard));
  return { topics: own, groups: own.flatMap(({ id }) => [...(groups.get(id)?.values() ?? [])]) };
}

/** `found` is what `verifyData` said of the directory. */
export async function repairData(found: DataReport): Promise<RepairReport> {
  const data = resolve(found.data);
  const lock = await lockDirectory(data);
  try {
    const repair = new Repair(new ReserveFile(nodeDisk, data, clock, silentLogger).disk, found);
    await repair.run();
    return repair.report;
  } catch (caught) {
    const { code, reason, localReason, hint } = GantryError.from(explainDiskError(caught, data));
    const next = code === "DISK_FULL" ? "Free some space, and run it again." : hint;
    throw new GantryError(code, `The repair of ${quotePath(data)} has stopped. ${localReason ?? reason}`, {
      hint: next,
      cause: caught,
    });
  } finally {
    await lock.release();
  }
}
