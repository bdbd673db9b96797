/** Loads the state of the whole cluster, and computes rates from the change since the previous load. */
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import type { Group, GroupStatus, Member, QueueBacklog } from "../../../gen/gantry/v1/group_pb.js";
import { type DescribeClusterResponse, NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import type { Topic, TopicStatus } from "../../../gen/gantry/v1/topic_pb.js";
import type { Transaction } from "../../../gen/gantry/v1/transaction_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { call, list, type Listed } from "./api.js";
import { sum } from "./format.js";

export interface Row<Settings, Status> {
  readonly settings: Settings;
  /** Missing if the call for it failed, or was not made. */
  status?: Status;
  error?: GantryError;
  /** Messages a second: stored in a topic, or finished by a group. */
  rate?: number;
  /** The count from whose growth the rate is computed. */
  counter?: { readonly value: number; readonly atMs: number };
}

export type TopicRow = Row<Topic, TopicStatus>;
export type GroupRow = Row<Group, GroupStatus>;

export interface Sample {
  readonly timeMs: number;
  readonly sent: number | null;
  readonly finished: number | null;
  readonly backlog: number | null;
}

export interface ClusterSummary {
  /** An error if the principal may not inspect the cluster. */
  readonly cluster: DescribeClusterResponse | GantryError;
  readonly topics: readonly TopicRow[];
  readonly groups: readonly GroupRow[];
  readonly parked: Listed<Transaction>;
  /** Some topics or groups have no figures, because there are so many. */
  readonly partial: boolean;
  readonly history: readonly Sample[];
}

const LISTED_MAX = 10_000;
export const DESCRIBED_MAX = 500;
/** A counter that rises by this much between two loads has crossed a jump in the offsets. */
const JUMP_OFFSETS_MIN = 1e8;
const CALLS_AT_ONCE = 3;
const HISTORY_MS = 10 * 60_000;

function backlogIn({ ready, blocked, inFlight, retrying }: QueueBacklog): bigint {
  return ready + blocked + inFlight + retrying;
}

export function backlogOf(status: GroupStatus | undefined): number {
  return sum(status?.queues ?? [], backlogIn);
}

/** When the oldest unsettled message was stored. Infinity if there is none. */
export function oldestOf(status: GroupStatus | undefined): number {
  return (status?.queues ?? []).reduce(
    (oldest, queue) => Math.min(oldest, Number(queue.oldestStoredAtMs) || oldest),
    Infinity,
  );
}

/** A client that sets no member id shows once for each shard's leader, under one name. */
export function membersOf({ members }: GroupStatus): Member[] {
  const byName = new Map<string, Member>();
  for (const member of members) {
    const first = byName.get(member.name || member.id) ?? { ...member, inFlight: 0n };
    const connected = first.connected || member.connected;
    byName.set(member.name || member.id, { ...first, connected, inFlight: first.inFlight + member.inFlight });
  }
  return [...byName.values()];
}

/** Rises by one for each message stored, and not with an offset jump. */
function storedIn({ queues }: TopicStatus): number {
  return sum(queues, ({ earliestOffset, messages }) => earliestOffset + messages);
}

function finishedIn({ queues }: GroupStatus): number {
  return sum(queues, (queue) => queue.nextOffset - backlogIn(queue) - queue.missed);
}

async function describeAll<Settings extends { name: string; topic?: string }, Status>(
  all: readonly Settings[],
  before: readonly Row<Settings, Status>[],
  describe: (settings: Settings) => Promise<{ status?: Status }>,
  counterOf: (status: Status) => number,
): Promise<Row<Settings, Status>[]> {
  const keyOf = ({ topic, name }: Settings): string => `${topic}/${name}`;
  const counters = new Map(before.map((row) => [keyOf(row.settings), row.counter]));
  const rows = all.map((settings): Row<Settings, Status> => ({ settings }));
  const waiting = rows.slice(0, DESCRIBED_MAX).values();
  const work = async (): Promise<void> => {
    for (const row of waiting) {
      try {
        row.status = (await describe(row.settings)).status!;
        const [last, now] = [
          counters.get(keyOf(row.settings)),
          { value: counterOf(row.status), atMs: performance.now() },
        ];
        if (last && now.value - last.value < JUMP_OFFSETS_MIN)
          row.rate = Math.max(0, ((now.value - last.value) * 1000) / (now.atMs - last.atMs));
        row.counter = now;
      } catch (caught) {
        row.error = GantryError.from(caught);
      }
    }
  };
  await Promise.all(Array.from({ length: CALLS_AT_ONCE }, work));
  return rows.filter(({ error }) => !error?.code.endsWith("_NOT_FOUND"));
}

/** Null while no row has a rate yet. */
function totalRate(rows: readonly { rate?: number }[]): number | null {
  return rows.length > 0 && rows.every(({ rate }) => rate === undefined) ? null : sum(rows, ({ rate }) => rate ?? 0);
}

export async function loadSummary(before: ClusterSummary | undefined): Promise<ClusterSummary> {
  const { method } = Admin;
  const [cluster, listedTopics, listedGroups, parked] = await Promise.all([
    call(NameServer.method.describeCluster, {}).catch(GantryError.from),
    list(
      LISTED_MAX,
      (page) => call(method.listTopics, page),
      (page) => page.topics,
    ),
    list(
      LISTED_MAX,
      (page) => call(method.listGroups, page),
      (page) => page.groups,
    ),
    // A failure is ignored here, because the topics and the cluster already report a shard that is down.
    list(
      100,
      (page) => call(method.listTransactions, { ...page, parkedOnly: true }),
      (page) => page.transactions,
    ).catch(() => ({ items: [], more: false })),
  ]);
  const topics = await describeAll(
    listedTopics.items,
    before?.topics ?? [],
    ({ name }) => call(method.describeTopic, { topic: name }),
    storedIn,
  );
  const groups = await describeAll(
    listedGroups.items,
    before?.groups ?? [],
    ({ topic, name }) => call(method.describeGroup, { topic, group: name }),
    finishedIn,
  );
  const timeMs = Date.now();
  const backlog = groups.some(({ error }) => error) ? null : sum(groups, ({ status }) => backlogOf(status));
  const history = [
    ...(before?.history ?? []).filter((sample) => sample.timeMs > timeMs - HISTORY_MS && sample.timeMs < timeMs),
    { timeMs, sent: totalRate(topics), finished: totalRate(groups), backlog },
  ];
  return { cluster, topics, groups, parked, history, partial: Math.max(topics.length, groups.length) > DESCRIBED_MAX };
}
