/** A shard's figures for every topic and group, a page at a time. It waits for no commit. */
import { create } from "@bufbuild/protobuf";
import {
  type ShardSurvey,
  ShardSurveySchema,
  type TopicDigest,
  TopicDigestSchema,
} from "../../../../gen/gantry/peer/v1/survey_pb.js";
import { digestOf } from "../../../common/model/reports/digests.js";
import { messagesBetween } from "../../state/jumps.js";
import type { ShardState } from "../../state/shard-state.js";
import type { TopicState } from "../../state/topics.js";
import { isParked } from "../../state/transactions.js";
import { describeGroup, type GroupStatusDeps } from "./group-status.js";

/** With this many of the largest digests, a page still fits one response. */
const GROUPS_PER_PAGE = 500;
const TOPICS_PER_PAGE = 1000;
/** A page of groups ends after this long, full or not. */
const PAGE_MS = 200;
/** A token is one of these, and then the last id that was reported. */
const TOPICS = "t";
const GROUPS = "g";

/** The ids at the time of a survey's first page, sorted. Surveys that overlap share the newer list. */
const sortedIds: WeakMap<ReadonlyMap<string, unknown>, string[]> = new WeakMap();

function idsAfter(byId: ReadonlyMap<string, unknown>, last: string, count: number): string[] {
  if (last === "" || !sortedIds.has(byId)) sortedIds.set(byId, [...byId.keys()].sort());
  const ids = sortedIds.get(byId)!;
  const first = ids.findIndex((id) => id > last);
  return first < 0 ? [] : ids.slice(first, first + count);
}

function digestTopic(state: ShardState, topic: TopicState): TopicDigest {
  const digest = create(TopicDigestSchema, {
    id: topic.id,
    keyed: topic.isKeyed,
    delayed: state.timers.pending(topic.id),
  });
  for (const { earliest, next, bytes, held, jumps } of topic.queues.values()) {
    const messages = messagesBetween(jumps, earliest, next);
    digest.messages += messages;
    digest.stored += earliest + messages;
    digest.bytes += bytes + held.bytes;
  }
  return digest;
}

function surveyTopics(state: ShardState, last: string): ShardSurvey {
  const ids = idsAfter(state.topics.byId, last, TOPICS_PER_PAGE);
  const digests = new Map<string, TopicDigest>();
  for (const id of ids) {
    const topic = state.topics.byId.get(id);
    if (topic) digests.set(id, digestTopic(state, topic));
  }
  for (const undecided of state.transactions.all()) {
    const digest = digests.get(undecided.topicId);
    if (!digest) continue;
    digest.undecided++;
    if (isParked(undecided)) digest.parked++;
  }
  const nextPageToken = ids.length === TOPICS_PER_PAGE ? TOPICS + ids.at(-1)! : GROUPS;
  return create(ShardSurveySchema, { topics: [...digests.values()], nextPageToken });
}

async function surveyGroups(deps: GroupStatusDeps, last: string): Promise<ShardSurvey> {
  const { state, clock, background } = deps;
  const ids = idsAfter(state.groups.byId, last, GROUPS_PER_PAGE);
  const page = create(ShardSurveySchema, { nextPageToken: ids.length === GROUPS_PER_PAGE ? GROUPS + ids.at(-1)! : "" });
  const startedMs = clock.monotonicMs();
  const endSlice = background.slicer();
  for (const id of ids) {
    const group = state.groups.byId.get(id);
    const topic = group && state.topics.byId.get(group.topicId);
    if (topic) page.groups.push(digestOf(id, await describeGroup(deps, { topic, group })));
    if (clock.monotonicMs() - startedMs > PAGE_MS) return { ...page, nextPageToken: GROUPS + id };
    await endSlice();
  }
  return page;
}

export async function surveyShard(deps: GroupStatusDeps, token: string): Promise<ShardSurvey> {
  return token.startsWith(GROUPS) ? surveyGroups(deps, token.slice(1)) : surveyTopics(deps.state, token.slice(1));
}
