/** The metrics of one process. docs/monitoring.md lists them. Their names never change. */
import { Severity } from "../../../gen/gantry/v1/diagnosis_pb.js";
import { Limit, type QueueBacklog } from "../../../gen/gantry/v1/group_pb.js";
import type { QueueStatus } from "../../../gen/gantry/v1/topic_pb.js";
import type { Broker } from "../../cluster/broker/broker.js";
import type { Histogram } from "../../common/util/histogram.js";
import type { NameServer } from "../../cluster/nameserver/name-server.js";
import type { DeliveryBudget } from "../../engine/shard/reader/delivery-budget.js";
import type { GroupMeasures, TopicMeasures } from "../../engine/shard/queries/measures.js";
import type { ShardEngine } from "../../engine/shard/shard-engine.js";
import { expiring } from "../api/access/credentials.js";
import type { UnsecuredCallers } from "../api/access/unsecured-callers.js";
import type { Diagnosis } from "../api/diagnosis/diagnosis.js";
import { Exposition, type Labels, type MetricLines } from "./exposition.js";

/** Only the credentials that expire first get a series. */
const EXPIRING_MAX = 1000;

export interface RemotingMeasures {
  readonly connections: number;
  readonly dropped: number;
  readonly requests: readonly { readonly request: string; readonly total: number; readonly failed: number }[];
}

export interface MetricsSource {
  readonly directory: Pick<NameServer, "brokers" | "shards" | "principals">;
  readonly unsecured?: UnsecuredCallers;
  readonly broker: Pick<Broker, "budget" | "engines" | "reports"> | undefined;
  readonly syncs: Histogram;
  readonly eventLoopDelays: Histogram;
  /** The port for RocketMQ's classic clients. */
  readonly remoting?: { measure?(): RemotingMeasures } | undefined;
  diagnose(): Promise<Diagnosis | undefined>;
  freeBytes(): Promise<number>;
  /** In a worker: `measureProcess` of every process of the broker. */
  readonly measureProcesses?: (() => Promise<MetricLines[]>) | undefined;
}

type ProcessSource = Pick<MetricsSource, "broker" | "syncs" | "eventLoopDelays" | "remoting">;

function sum<Item>(items: readonly Item[], valueOf: (item: Item) => number | bigint): number {
  return items.reduce((total: number, item: Item): number => total + Number(valueOf(item)), 0);
}

function addTopic(page: Exposition, shard: Labels, { topic, counts, status }: TopicMeasures): void {
  const at = { ...shard, topic };
  const stored = (field: "messages" | "bytes"): number => sum(status.queues, (queue: QueueStatus) => queue[field]);
  page.counter("gantry_messages_in_total", "Messages that took an offset.", at, counts.enqueued);
  page.counter("gantry_bytes_in_total", "Their size in the log.", at, counts.enqueuedBytes);
  page.gauge("gantry_topic_messages", "Messages kept.", at, stored("messages"));
  page.gauge("gantry_topic_bytes", "Their size.", at, stored("bytes"));
  page.gauge("gantry_delayed_messages", "Delayed messages that are not due yet.", at, status.delayed);
  page.counter("gantry_delayed_cancelled_total", "Delayed messages that were cancelled.", at, counts.cancelled);
  page.gauge("gantry_requests_waiting", "Requests whose senders wait for a reply.", at, counts.waitingRequests);
  page.counter("gantry_replies_total", "Replies stored.", at, counts.replies);
  page.counter("gantry_request_timeouts_total", "Requests with no reply in time.", at, counts.requestTimeouts);
  page.gauge("gantry_half_messages", "Transactions with no outcome yet.", at, status.undecided);
  const steps = { prepared: counts.prepared, committed: counts.committed, rolled_back: counts.rolledBack };
  for (const [step, count] of Object.entries(steps)) {
    page.counter("gantry_transactions_total", "Steps of transactions.", { ...at, step }, count);
  }
}

function addLimits(page: Exposition, at: Labels, { limits, status }: GroupMeasures): void {
  const all = [
    ["rate", Limit.RATE, limits?.rateLimit],
    ["in_flight", Limit.IN_FLIGHT, limits?.maxInFlight],
  ] as const;
  for (const [limit, kind, value] of all) {
    if (!value) continue;
    page.gauge("gantry_group_limit", "Deliveries a second, or messages in flight.", { ...at, limit }, value);
    const isReached = Number(status.limitReached === kind);
    page.gauge("gantry_group_limit_reached", "1 while the limit holds the group back.", { ...at, limit }, isReached);
  }
}

function addGroup(page: Exposition, shard: Labels, measures: GroupMeasures): void {
  const { topic, group, counts, status } = measures;
  const at = { ...shard, topic, group };
  addLimits(page, at, measures);
  const total = (
    field: "ready" | "blocked" | "inFlight" | "retrying" | "deferred" | "dead" | "missed" | "expired",
  ): number => sum(status.queues, (queue: QueueBacklog) => queue[field]);
  page.counter("gantry_group_acknowledged_total", "Messages acknowledged.", at, counts.acknowledged);
  page.counter("gantry_group_emitted_total", "Messages sent with acknowledgements.", at, counts.emitted);
  page.counter("gantry_group_failed_attempts_total", "Attempts that failed or timed out.", at, counts.failed);
  page.counter("gantry_group_deferred_total", "Times that a message was deferred.", at, counts.deferred);
  page.counter("gantry_group_dead_lettered_total", "Messages that became dead letters.", at, counts.deadLettered);
  page.gauge("gantry_group_missed_messages", "Messages removed or damaged while still needed.", at, total("missed"));
  page.counter(
    "gantry_group_expired_total",
    "Messages dropped because their time to live had passed.",
    at,
    total("expired"),
  );
  const backlog = {
    ready: total("ready"),
    blocked: total("blocked"),
    in_flight: total("inFlight"),
    retrying: total("retrying"),
    deferred: total("deferred"),
  };
  for (const [state, count] of Object.entries(backlog)) {
    page.gauge("gantry_group_backlog_messages", "Messages not acknowledged yet.", { ...at, state }, count);
  }
  page.gauge("gantry_group_dead_letters", "Dead letters kept.", at, total("dead"));
  page.gauge("gantry_group_blocked_keys", "Sequences that wait for a failed message.", at, status.blockerCount);
  const stalled = status.queues.filter((queue: QueueBacklog): boolean => queue.stalled !== "").length;
  page.gauge("gantry_group_stalled_queues", "Queues that pause because too many keys are blocked.", at, stalled);
  const connected = status.members.filter((member): boolean => member.connected).length;
  page.gauge("gantry_group_members", "Connected members.", at, connected);
  const oldestMs = status.queues.reduce(
    (oldest: number, queue: QueueBacklog): number => Math.min(oldest, Number(queue.oldestStoredAtMs) || Infinity),
    Infinity,
  );
  if (oldestMs === Infinity) return;
  page.gauge("gantry_group_oldest_timestamp_seconds", "When the backlog's oldest was stored.", at, oldestMs / 1000);
}

async function addReplica(page: Exposition, at: Labels, replica: ShardEngine): Promise<void> {
  const { log } = replica;
  const bytes = sum(log.segments(), ({ base, end }): number => end - base);
  page.gauge("gantry_log_bytes", "The size of this replica's log.", at, bytes);
  page.gauge("gantry_log_damaged_stretches", "Damage that is known and not repaired.", at, log.damage.length);
  page.gauge("gantry_log_disk_full", "1 while sends are refused for lack of space.", at, log.spaceShortage ? 1 : 0);
  // If the shard stops leading during the measurement, its series are left out.
  const measures = await replica.measure()?.catch((): undefined => undefined);
  if (!measures) return;
  page.histogram("gantry_send_duration_seconds", "From a batch's arrival to its commit.", at, measures.sends);
  page.gauge("gantry_parked_transactions", "Transactions that wait for an operator.", at, measures.parked);
  page.gauge("gantry_unchecked_transactions", "Transactions that no producer answers for.", at, measures.unchecked);
  page.gauge("gantry_outbox_messages", "Messages on their way to other shards.", at, measures.outbox.messages);
  page.gauge("gantry_outbox_oldest_age_seconds", "How long the oldest has waited.", at, measures.outbox.ageMs / 1000);
  page.gauge("gantry_metrics_omitted", "Topics and groups that have no series.", at, measures.omitted);
  for (const { topic, group, member, messages } of replica.abandoned()) {
    const help = "Messages held by a group or member that has long had no consumer.";
    page.gauge("gantry_group_abandoned_messages", help, { ...at, topic, group, member }, messages);
  }
  for (const topic of measures.topics) addTopic(page, at, topic);
  for (const group of measures.groups) addGroup(page, at, group);
}

function addDelivery(page: Exposition, budget: DeliveryBudget): void {
  const { usedBytes, bytesMax, waitingReads, readBytes, reclaims } = budget.measure();
  const { bytes = 0, stalledBytes = 0, aborted = 0 } = budget.responses ?? {};
  page.gauge("gantry_read_cache_bytes", "Messages in memory for consumers, and reads under way.", {}, usedBytes);
  page.gauge("gantry_read_cache_limit_bytes", "The budget for those.", {}, bytesMax);
  page.gauge("gantry_reads_waiting", "Reads that wait for room in the budget.", {}, waitingReads);
  page.counter("gantry_read_bytes_total", "Bytes of the log that were read for consumers.", {}, readBytes);
  page.counter(
    "gantry_read_cache_reclaims_total",
    "Times that a consumer had to give its messages back.",
    {},
    reclaims,
  );
  const waiting = { moving: bytes - stalledBytes, stalled: stalledBytes };
  for (const [state, value] of Object.entries(waiting))
    page.gauge("gantry_response_bytes", "Responses that wait for consumers to read them.", { state }, value);
  page.counter("gantry_stalled_streams_ended_total", "Streams that were ended for not being read.", {}, aborted);
}

function addRemoting(page: Exposition, { connections, dropped, requests }: RemotingMeasures): void {
  page.gauge("gantry_remoting_connections", "Connections of RocketMQ's classic clients.", {}, connections);
  page.counter("gantry_remoting_dropped_connections_total", "Those closed for bad bytes or at a limit.", {}, dropped);
  for (const { request, total, failed } of requests) {
    page.counter("gantry_remoting_requests_total", "Their requests.", { request }, total);
    page.counter("gantry_remoting_failed_requests_total", "Those that were refused or failed.", { request }, failed);
  }
}

function addCluster(page: Exposition, { directory }: MetricsSource): void {
  for (const { name, live } of directory.brokers()) {
    page.gauge("gantry_broker_live", "1 while the name server hears from the broker.", { broker: name }, Number(live));
  }
  for (const { id, leader, replicas, inSync, epoch } of directory.shards()) {
    const at = { shard: id };
    page.gauge("gantry_shard_has_leader", "1 while the shard has a leader.", at, leader === "" ? 0 : 1);
    page.gauge("gantry_shard_epoch", "Counts the shard's leaders.", at, epoch);
    page.gauge("gantry_shard_replicas", "Replicas that the shard should have.", at, replicas.length);
    page.gauge("gantry_shard_in_sync_replicas", "Replicas that hold every committed message.", at, inSync.length);
  }
}

function addAccess(page: Exposition, { directory, unsecured }: MetricsSource): void {
  const upcoming = expiring(directory.principals.records).filter(({ expiresAtMs }) => expiresAtMs > Date.now());
  for (const { principal, id, expiresAtMs } of upcoming.slice(0, EXPIRING_MAX)) {
    const at = { principal, credential: id };
    page.gauge("gantry_credential_expiry_timestamp_seconds", "When it expires.", at, Number(expiresAtMs) / 1000);
  }
  for (const lacks of ["tls", "credential"] as const) {
    const open = sum(unsecured?.list() ?? [], (caller) => (caller.lacks === lacks ? caller.open : 0));
    page.gauge("gantry_unsecured_open", "Connections and streams that only a rollout admits.", { lacks }, open);
    const total = unsecured?.totals[lacks] ?? 0;
    page.counter("gantry_unsecured_total", "Rises whenever a rollout admits a caller.", { lacks }, total);
  }
}

function addHealth(page: Exposition, diagnosis: Diagnosis | undefined): void {
  const current = diagnosis?.severity ?? Severity.UNKNOWN;
  for (const severity of [Severity.OK, Severity.WARNING, Severity.UNKNOWN, Severity.PROBLEM]) {
    const at = { severity: Severity[severity].toLowerCase() };
    page.gauge("gantry_health", "1 for the cluster's health as this node sees it.", at, Number(severity === current));
  }
  for (const [kind, count] of diagnosis?.kinds ?? []) {
    page.gauge("gantry_findings", "Things in the cluster that need attention.", { kind }, count);
  }
}

/** The series that only this process can measure. */
export async function measureProcess(source: ProcessSource, labels?: Labels): Promise<MetricLines> {
  const { broker } = source;
  const page = new Exposition(labels);
  const { user, system } = process.cpuUsage();
  page.counter("process_cpu_seconds_total", "User and system CPU time.", {}, (user + system) / 1e6);
  page.gauge("process_resident_memory_bytes", "Resident memory.", {}, process.memoryUsage.rss());
  page.gauge("process_start_time_seconds", "When the process started.", {}, performance.timeOrigin / 1000);
  page.histogram("gantry_event_loop_delay_seconds", "How late a timer ran.", {}, source.eventLoopDelays);
  const remoting = source.remoting?.measure?.();
  if (remoting) addRemoting(page, remoting);
  if (!broker) return page.lines;

  page.histogram("gantry_sync_duration_seconds", "Writes to the log, with their sync.", {}, source.syncs);
  for (const { shard, lag } of broker.reports()) {
    for (const [follower, bytes] of Object.entries(lag)) {
      page.gauge("gantry_replica_lag_bytes", "How far a follower is behind.", { shard, follower }, Math.max(0, bytes));
    }
  }
  addDelivery(page, broker.budget);
  for (const [shard, replica] of broker.engines()) await addReplica(page, { shard }, replica);
  return page.lines;
}

export async function renderMetrics(source: MetricsSource): Promise<string> {
  const page = new Exposition();
  addCluster(page, source);
  addHealth(page, await source.diagnose());
  addAccess(page, source);
  if (source.broker) {
    const freeBytes = await source.freeBytes().catch(() => NaN);
    page.gauge("gantry_disk_free_bytes", "Free space for the data directory.", {}, freeBytes);
  }
  for (const lines of (await source.measureProcesses?.()) ?? [await measureProcess(source)]) page.merge(lines);
  return page.render();
}
