import { definedTopic, isRun } from "../messaging/records.js";
import { readRun, runEnd } from "../messaging/run.js";
import { INDEXER_VERSION, indexRecord } from "../messaging/terms.js";
import { quote } from "../model/errors.js";
import type { Disk } from "../storage/disk.js";
import type { Damage } from "../storage/log-store.js";
import { verifyLogStore } from "../storage/verify.js";

export interface ShardFinding {
  /** A notice is what a crash leaves behind, or what the next start rebuilds. */
  readonly severity: "damage" | "notice";
  readonly file: string;
  readonly text: string;
}

export interface ShardReport {
  readonly segments: number;
  readonly records: number;
  readonly bytes: number;
  readonly findings: readonly ShardFinding[];
}

const NAMED_LOSSES_MAX = 100;

/** Checks a shard's directory and changes nothing. Where it can, it says which messages damage has taken. */
export async function verifyShard(options: { disk: Disk; directory: string; id: number }): Promise<ShardReport> {
  const queues = new Map<string, { next: number; damageSeen: number }>();
  const topicNames = new Map<string, string>();
  const losses: ShardFinding[] = [];
  let damageSeen = 0;
  let lastDamage: Damage | undefined;
  const report = await verifyLogStore({
    ...options,
    shard: options.id,
    indexer: indexRecord,
    indexerVersion: INDEXER_VERSION,
    onDamage(damage: Damage): void {
      lastDamage = damage;
      damageSeen++;
    },
    onRecord(record: Buffer): void {
      const defined = definedTopic(record);
      if (defined) topicNames.set(defined.id, defined.settings!.name);
      if (!isRun(record)) return;
      const run = readRun(record);
      const place = `${run.topicId}:${run.queue}`;
      const last = queues.get(place);
      if (last && last.damageSeen < damageSeen && last.next < run.firstOffset && losses.length < NAMED_LOSSES_MAX) {
        const name = topicNames.get(run.topicId);
        const topic = name === undefined ? `the topic with id ${run.topicId}` : `topic ${quote(name)}`;
        const text = `Offsets ${last.next} to ${run.firstOffset - 1} of queue ${run.queue} in ${topic} are missing around the damage.`;
        losses.push({ severity: "damage", file: lastDamage!.file, text });
      }
      queues.set(place, { next: Math.max(last?.next ?? 0, runEnd(run)), damageSeen });
    },
  });
  const findings = report.findings.map(({ severity, file, text }): ShardFinding => ({
    severity: severity === "lost" ? "damage" : "notice",
    file,
    text,
  }));
  const { segmentCount: segments, recordCount: records, logBytes: bytes } = report;
  return { segments, records, bytes, findings: [...findings, ...losses] };
}
