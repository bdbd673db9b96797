/** `gantry verify` for one shard: turns damage in its files into the messages that are lost. It changes no file. */
import { Routing } from "../../../gen/gantry/v1/topic_pb.js";
import { INDEXER_VERSION, indexRecord } from "../state/records/terms.js";
import type { Disk } from "../log/disk/disk.js";
import type { Damage, RecordRef } from "../log/log-store.js";
import type { Snapshot } from "../log/snapshots/snapshot-file.js";
import { verifyLogStore } from "./verify-log.js";
import { MessageAudit, topicLabel } from "./message-audit.js";
import { Recovery } from "../shard/recovery.js";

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
  readonly canOpen: boolean;
  /** What is lost may include the newest messages of a queue. */
  readonly mayReuseOffsets: boolean;
  /** The shards on which its topics have queues. */
  readonly siblings: readonly number[];
  /** It holds a topic with single routing. */
  readonly single: boolean;
}

const NAMED_LOSSES_MAX = 1000;

/** After damage, the end of a queue is unknown unless it has a later message. */
function* unknownEnds(recovery: Recovery): Generator<string> {
  for (const topic of recovery.state.topics.byId.values()) {
    const queues = topic.ownQueues.filter((number: number) => recovery.hiddenOffsets(topic.queues.get(number)) > 0);
    const ends = queues.slice(0, 16).map((number: number) => `queue ${number} from offset ${topic.queue(number).next}`);
    if (queues.length > ends.length) ends.push(`and ${queues.length - ends.length} more queues`);
    if (ends.length > 0) yield `The newest messages in ${topicLabel(topic)} may be lost: ${ends.join(", ")}.`;
  }
}

/** Checks a shard's directory and changes nothing. It says which messages damage has taken. */
export async function verifyShard(options: { disk: Disk; directory: string; id: number }): Promise<ShardReport> {
  const recovery = new Recovery(options.id);
  const audit = new MessageAudit();
  let replayFrom = 0;
  const report = await verifyLogStore({
    ...options,
    shard: options.id,
    indexer: indexRecord,
    indexerVersion: INDEXER_VERSION,
    onSnapshot({ position, sections }: Snapshot): void {
      recovery.restore(sections);
      replayFrom = position;
    },
    onDamage(damage: Damage): void {
      if (damage.end > replayFrom) recovery.skip(damage);
    },
    onRecord(record: Buffer, ref: RecordRef, segment: number): void {
      audit.note(record);
      if (ref.position >= replayFrom) recovery.replay(record, ref, segment);
    },
  });
  const findings = report.findings.map(({ severity, file, text }): ShardFinding => ({
    severity: severity === "lost" ? "damage" : "notice",
    file,
    text,
  }));
  const { segmentCount: segments, recordCount: records, logBytes: bytes, canOpen } = report;
  const losses = canOpen ? [...audit.losses(recovery.state), ...unknownEnds(recovery)] : [];
  const unnamed = losses.splice(NAMED_LOSSES_MAX).length;
  if (unnamed > 0) losses.push(`There are ${unnamed} more losses like these.`);
  // If no file is damaged, the missing messages are a loss that an earlier repair accepted.
  const severity = report.damage.length > 0 ? "damage" : "notice";
  for (const text of losses) findings.push({ severity, file: options.directory, text });
  const topics = [...recovery.state.topics.byId.values()].map(({ definition }) => definition);
  const siblings = new Set(topics.flatMap(({ queueShards }) => queueShards));
  return {
    segments,
    records,
    bytes,
    findings,
    canOpen,
    mayReuseOffsets: !canOpen || recovery.metDamage,
    siblings: [...siblings],
    single: topics.some(({ settings }) => settings?.routing === Routing.SINGLE),
  };
}
