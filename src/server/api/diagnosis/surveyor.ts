/** Asks every shard for its figures, and works out each topic's and group's. */
import { create } from "@bufbuild/protobuf";
import type { GroupDigest, TopicDigest } from "../../../../gen/gantry/peer/v1/survey_pb.js";
import type { GroupDefinition, TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import {
  type GroupFigures,
  type GroupSummary,
  GroupSummarySchema,
  type TopicFigures,
  TopicFiguresSchema,
} from "../../../../gen/gantry/v1/diagnosis_pb.js";
import { ShardCondition } from "../../../../gen/gantry/v1/name_server_pb.js";
import type { Topic } from "../../../../gen/gantry/v1/topic_pb.js";
import { keySpread } from "../../../cluster/nameserver/placement/spread-queues.js";
import { requireShard, shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { GantryError } from "../../../common/model/errors.js";
import { mergeDigests } from "../../../common/model/reports/digests.js";
import { type Clock, within } from "../../../common/util/clock.js";
import { currentSettings } from "../admin/topic-settings.js";
import { type ClusterView, viewCluster } from "../cluster/cluster-view.js";
import type { ApiContext } from "../context.js";
import { groupFigures, groupFindings } from "./group-findings.js";
import { Rates } from "./rates.js";
import { Pacer } from "./pacer.js";
import type { Work } from "./shared-work.js";

/** A frozen shard must not keep a caller from hearing about the others. */
const PAGE_WAIT_MS = 5000;

/** Figures are absent where a shard gave none. `known` is then the sum of those that did. */
export interface SurveyedTopic {
  readonly settings: Topic;
  readonly known: TopicFigures;
  readonly isComplete: boolean;
  /** How many shards its order keys use, and how many they could. Absent if it has had no key lately. */
  readonly keySpread?: { used: number; possible: number } | undefined;
  readonly groups: readonly { readonly summary: GroupSummary; readonly known: GroupFigures }[];
}

export interface Survey {
  readonly timeMs: number;
  readonly cluster: ClusterView;
  /** Sorted by name, as are their groups. */
  readonly topics: readonly SurveyedTopic[];
  /** The shards that gave no figures, and why. */
  readonly silent: ReadonlyMap<number, string>;
}

interface ShardFigures {
  readonly topics: Map<string, TopicDigest>;
  readonly groups: Map<string, GroupDigest>;
}

type Answers = ReadonlyMap<number, ShardFigures>;

export class Surveyor {
  private readonly rates: Rates = new Rates();

  /** `clock` paces the work. Findings go by the context's clock, as stored times do. */
  constructor(
    private readonly context: ApiContext,
    private readonly clock: Clock,
  ) {}

  async survey(): Promise<Work<Survey>> {
    const { directory } = this.context;
    const cluster = await viewCluster(directory);
    const timeMs = this.context.clock.wallMs();
    const answers = new Map<number, ShardFigures>();
    const silent = new Map<number, string>();
    const askedMs = this.clock.monotonicMs();
    // Time spent waiting for a shard that never answers does not count as work.
    let workMs = 0;
    const ask = async (shard: ShardRecord): Promise<void> => {
      if (cluster.conditionOf(shard) === ShardCondition.UNAVAILABLE) return void silent.set(shard.id, "");
      try {
        answers.set(shard.id, await this.askShard(shard.id));
        workMs = this.clock.monotonicMs() - askedMs;
      } catch (caught) {
        silent.set(shard.id, GantryError.from(caught).reason);
      }
    };
    const names = directory.topicNames();
    await Promise.all(cluster.shards.map(ask));
    const answeredMs = this.clock.monotonicMs();
    const topics = await this.summarize(names, answers, askedMs, timeMs);
    return { result: { timeMs, cluster, topics, silent }, workMs: workMs + this.clock.monotonicMs() - answeredMs };
  }

  private async askShard(id: number): Promise<ShardFigures> {
    const figures: ShardFigures = { topics: new Map(), groups: new Map() };
    const pacer = new Pacer(this.clock);
    let token = "";
    do {
      const page = await within(this.clock, PAGE_WAIT_MS, requireShard(this.context.shards, id).survey(token));
      if (!page) throw new GantryError("UNAVAILABLE", `Shard ${id} did not answer in time.`, { retryable: true });
      for (const digest of page.topics) figures.topics.set(digest.id, digest);
      for (const digest of page.groups) figures.groups.set(digest.id, digest);
      token = page.nextPageToken;
      if (pacer.isTurnOver()) await pacer.nextTurn();
    } while (token !== "");
    return figures;
  }

  private async summarize(
    names: readonly string[],
    answers: Answers,
    askedMs: number,
    timeMs: number,
  ): Promise<SurveyedTopic[]> {
    const { directory } = this.context;
    const pacer = new Pacer(this.clock);
    const topics: SurveyedTopic[] = [];
    this.rates.begin(askedMs);
    for (const name of names) {
      const topic = directory.topic(name);
      if (!topic) continue;
      const groups = [];
      for (const group of directory
        .groups(topic.id)
        .toSorted((a, b) => (a.settings!.name < b.settings!.name ? -1 : 1))) {
        groups.push(this.summarizeGroup(topic, group, answers, timeMs));
        if (pacer.isTurnOver()) await pacer.nextTurn();
      }
      topics.push({ ...this.summarizeTopic(topic, answers), groups });
      if (pacer.isTurnOver()) await pacer.nextTurn();
    }
    return topics;
  }

  private summarizeTopic(topic: TopicDefinition, answers: Answers): Omit<SurveyedTopic, "groups"> {
    const known = create(TopicFiguresSchema);
    const isComplete = shardsOf(topic).every((id) => answers.has(id));
    let stored = 0;
    for (const id of shardsOf(topic)) {
      // A shard that has yet to log the topic holds none of its messages.
      const digest = answers.get(id)?.topics.get(topic.id);
      if (!digest) continue;
      for (const key of ["messages", "bytes", "delayed", "undecided", "parked"] as const)
        known[key] += BigInt(digest[key]);
      stored += digest.stored;
    }
    if (isComplete) known.sentPerSecond = this.rates.of(topic.id, stored);
    const isKeyed = shardsOf(topic).some((id) => answers.get(id)?.topics.get(topic.id)?.keyed);
    const spread = isKeyed ? keySpread(topic, this.context.directory.shards()) : undefined;
    return { settings: currentSettings(this.context.directory, topic), keySpread: spread, known, isComplete };
  }

  private summarizeGroup(
    topic: TopicDefinition,
    { id, settings }: GroupDefinition,
    answers: Answers,
    timeMs: number,
  ): SurveyedTopic["groups"][number] {
    const parts = shardsOf(topic).flatMap((shard) => answers.get(shard)?.groups.get(id) ?? []);
    const isComplete = parts.length === shardsOf(topic).length;
    const digest = mergeDigests(parts);
    const known = groupFigures(digest);
    const summary = create(GroupSummarySchema);
    summary.group = settings;
    summary.findings = groupFindings(settings!, digest, isComplete, timeMs).filter(
      ({ kind }, index, all) => all.findIndex((one) => one.kind === kind) === index,
    );
    if (isComplete) {
      known.finishedPerSecond = this.rates.of(id, digest.finished);
      summary.figures = known;
    }
    return { summary, known };
  }
}
