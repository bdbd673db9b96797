// Checks a data directory offline. It only reads.
import { resolve } from "node:path";
import { GantryError } from "../model/errors.js";
import { Catalog } from "../nameserver/catalog.js";
import { readMetadataFile } from "../nameserver/file-store.js";
import { type ShardFinding as Finding, verifyShard } from "../shard/verify-shard.js";
import { isDirectoryLocked } from "../storage/directory-lock.js";
import type { Disk } from "../storage/disk.js";
import { nodeDisk } from "../storage/node-disk.js";
import { explainDiskError, quotePath } from "../storage/storage-errors.js";
import { identityPath, listShardIds, metadataPath, readIdentity, shardDirectory } from "./data-directory.js";

export interface ShardSummary {
  readonly id: number;
  readonly segments: number;
  readonly records: number;
  readonly bytes: number;
}

export interface DataReport {
  /** Absolute. */
  readonly data: string;
  /** No finding is damage. */
  readonly ok: boolean;
  readonly shards: ShardSummary[];
  readonly findings: Finding[];
}

/** Damage in one file must not keep the others from being checked. */
async function noting<Result>(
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
    hint: "Stop it first: files that are being written can look damaged.",
  });
}

async function checkMetadata(disk: Disk, data: string, shardIds: number[], findings: Finding[]): Promise<void> {
  const damage = (file: string, text: string): void => void findings.push({ severity: "damage", file, text });
  const identity = await noting(findings, identityPath(data), () => readIdentity(disk, data));
  const metadata = await noting(findings, metadataPath(data), () => readMetadataFile(disk, metadataPath(data)));
  if (!identity && !metadata && shardIds.length === 0 && findings.length === 0) {
    throw new GantryError("DIRECTORY_UNUSABLE", `There is no Gantry data in ${quotePath(data)}.`, {
      hint: "Give --data the directory that the server was started with.",
    });
  }
  if (!identity && !findings.some(({ file }) => file === identityPath(data))) {
    findings.push({ severity: "notice", file: identityPath(data), text: "It is missing. The next start writes it." });
  }
  if (!metadata?.whole) {
    const problem = metadata ? `It is torn or damaged from byte ${metadata.intactBytes} on.` : "It is missing.";
    damage(metadataPath(data), `${problem} The next start rebuilds what it lacks from the shards.`);
  }
  const catalog = new Catalog([...(metadata?.entries.values() ?? [])]);
  if (identity && catalog.cluster && catalog.cluster.id !== identity.clusterId) {
    damage(metadataPath(data), "It is from another cluster. Put this directory's own back, or delete it.");
  }
  for (const { id, epoch } of catalog.shards.values()) {
    if (epoch === 0 || shardIds.includes(id)) continue;
    damage(shardDirectory(data, id), `Shard ${id} is missing, with its messages. Restore it from a backup.`);
  }
}

export async function verifyData(path: string): Promise<DataReport> {
  const disk = nodeDisk;
  const data = resolve(path);
  const shardIds = await listShardIds(disk, data);
  await refuseUnlessStopped(data);
  const findings: Finding[] = [];
  const shards: ShardSummary[] = [];
  await checkMetadata(disk, data, shardIds, findings);
  for (const id of shardIds) {
    const directory = shardDirectory(data, id);
    const report = await noting(findings, directory, () => verifyShard({ disk, directory, id }));
    if (!report) continue;
    shards.push({ id, segments: report.segments, records: report.records, bytes: report.bytes });
    for (const finding of report.findings) findings.push(finding);
  }
  // A server that started meanwhile would have made the findings worthless.
  await refuseUnlessStopped(data);
  return { data, ok: findings.every(({ severity }) => severity !== "damage"), shards, findings };
}
