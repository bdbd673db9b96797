// Checks a data directory offline. It only reads.
import { join, resolve } from "node:path";
import { ReplicaMark } from "../../cluster/replica/replica-mark.js";
import { GantryError } from "../../common/model/errors.js";
import { Catalog } from "../../cluster/nameserver/store/catalog.js";
import { readMetadataFile } from "../../cluster/nameserver/store/file-store.js";
import { type ShardFinding as Finding, verifyShard } from "../../engine/offline/verify-shard.js";
import { isDirectoryLocked } from "../../engine/log/disk/directory-lock.js";
import type { Disk } from "../../engine/log/disk/disk.js";
import { nodeDisk } from "../../engine/log/disk/node-disk.js";
import { explainDiskError, quotePath } from "../../engine/log/disk/storage-errors.js";
import { isInstalling } from "../../engine/log/transfer/installing.js";
import {
  identityPath,
  listShardIds,
  metadataPath,
  noData,
  readIdentity,
  shardDirectory,
} from "../data/data-directory.js";
import { refuseNewerData } from "../data/format-check.js";

export interface ShardSummary {
  readonly id: number;
  readonly segments: number;
  readonly records: number;
  readonly bytes: number;
}

export interface DataReport {
  /** Absolute. */
  readonly data: string;
  /** True if no finding is damage. */
  readonly ok: boolean;
  readonly shards: ShardSummary[];
  readonly missingShards: number[];
  readonly findings: Finding[];
}

/** Damage in one file must not keep the others from being checked. */
async function recordingDamage<Result>(
  findings: Finding[],
  file: string,
  check: () => Promise<Result>,
): Promise<Result | undefined> {
  try {
    return await check();
  } catch (caught) {
    const error = explainDiskError(caught, file);
    if (!(error instanceof GantryError) || error.code !== "DATA_DAMAGED") throw error;
    findings.push({ severity: "damage", file, text: error.message });
    return undefined;
  }
}

async function refuseUnlessStopped(data: string): Promise<void> {
  if (!(await isDirectoryLocked(data))) return;
  throw new GantryError("DIRECTORY_LOCKED", `A running server is using the data directory ${quotePath(data)}.`, {
    hint: "Stop it first, or run gantry backup, which checks the copy that it makes.",
  });
}

/** A broker's metadata is with its name server, so only the mark of each replica is checked here. */
async function checkReplicaMarks(
  disk: Disk,
  data: string,
  clusterId: string,
  shardIds: number[],
  findings: Finding[],
): Promise<void> {
  for (const id of shardIds) {
    const file = join(shardDirectory(data, id), "copy");
    const mark = new ReplicaMark(disk, shardDirectory(data, id), clusterId);
    try {
      await mark.read();
      if (mark.isComplete) continue;
      findings.push({
        severity: "notice",
        file,
        text: "It is missing or damaged, so this replica must catch up with any others before it can lead.",
      });
    } catch (caught) {
      if (!(caught instanceof GantryError) || caught.code !== "DIRECTORY_UNUSABLE")
        throw explainDiskError(caught, file);
      findings.push({ severity: "damage", file, text: caught.message });
    }
  }
}

/** Returns the shards whose only replica should be here. `named` are the shards that the logs here refer to. */
async function checkMetadata(
  disk: Disk,
  data: string,
  shardIds: number[],
  named: Set<number>,
  findings: Finding[],
): Promise<number[]> {
  const damage = (file: string, text: string): void => void findings.push({ severity: "damage", file, text });
  const identity = await recordingDamage(findings, identityPath(data), () => readIdentity(disk, data));
  if (identity?.joined) return checkReplicaMarks(disk, data, identity.clusterId, shardIds, findings).then(() => []);
  const metadata = await recordingDamage(findings, metadataPath(data), () =>
    readMetadataFile(disk, metadataPath(data)),
  );
  if (!identity && !metadata && shardIds.length === 0 && findings.length === 0) throw noData(data);
  if (!identity && !findings.some(({ file }) => file === identityPath(data))) {
    findings.push({ severity: "notice", file: identityPath(data), text: "It is missing. The next start writes it." });
  }
  if (!metadata?.intact) {
    const problem = metadata ? `It is torn or damaged from byte ${metadata.intactBytes} on.` : "It is missing.";
    const remedy =
      identity?.broker === "" ? "Restore it from a backup." : "The next start rebuilds what it lacks from the shards.";
    damage(metadataPath(data), `${problem} ${remedy}`);
  }
  const catalog = new Catalog([...(metadata?.entries.values() ?? [])]);
  if (identity && catalog.cluster && catalog.cluster.id !== identity.clusterId) {
    damage(metadataPath(data), "It is from another cluster. Put this directory's own back, or delete it.");
  }
  const own = [...catalog.shards.values()].filter(
    ({ epoch, replicas }) => epoch > 0 && replicas.length === 1 && (identity?.broker ?? replicas[0]) === replicas[0],
  );
  const isLone = identity !== undefined && catalog.brokers.size <= 1;
  return [...own.map(({ id }) => id), ...[...named].filter((id: number) => isLone && !catalog.shards.has(id))];
}

export async function verifyData(path: string): Promise<DataReport> {
  const disk = nodeDisk;
  const data = resolve(path);
  const shardIds = await listShardIds(disk, data);
  await refuseUnlessStopped(data);
  const findings: Finding[] = [];
  const shards: ShardSummary[] = [];
  const named = new Set<number>();
  await refuseNewerData(disk, data);
  for (const id of shardIds) {
    const directory = shardDirectory(data, id);
    // A folder that cannot be listed is reported below.
    if (await isInstalling(disk, directory).catch(() => false)) {
      const text = `The log of shard ${id} was being replaced, so it is not checked. Start the broker, which finishes that.`;
      findings.push({ severity: "notice", file: directory, text });
      continue;
    }
    const report = await recordingDamage(findings, directory, () => verifyShard({ disk, directory, id }));
    if (!report) continue;
    shards.push({ id, segments: report.segments, records: report.records, bytes: report.bytes });
    for (const finding of report.findings) findings.push(finding);
    for (const sibling of report.siblings) named.add(sibling);
  }
  const missingShards = (await checkMetadata(disk, data, shardIds, named, findings)).filter(
    (id: number) =>
      !shards.some((shard) => shard.id === id && shard.bytes > 0) &&
      !findings.some(({ file }) => file === shardDirectory(data, id)),
  );
  for (const id of missingShards)
    findings.push({
      severity: "damage",
      file: shardDirectory(data, id),
      text: `Shard ${id} is missing, with its messages. Restore it from a backup.`,
    });
  // A server that started meanwhile would have made the findings worthless.
  await refuseUnlessStopped(data);
  return { data, ok: findings.every(({ severity }) => severity !== "damage"), shards, missingShards, findings };
}
