import type { MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import type {
  DiagnoseRequest,
  DiagnoseResponseSchema,
  ListGroupSummariesRequest,
  ListTopicSummariesRequest,
} from "../../../../gen/gantry/v1/admin_pb.js";
import {
  FindingSchema,
  type GroupSummary,
  GroupSummarySchema,
  type TopicSummary,
  TopicSummarySchema,
} from "../../../../gen/gantry/v1/diagnosis_pb.js";
import { invalidPageToken } from "../../../cluster/routing/merge-pages.js";
import type { Page } from "../../../common/model/shard-api.js";
import { type Clock, within } from "../../../common/util/clock.js";
import { textMatcher } from "../../../common/util/text-search.js";
import type { Principal, Resource } from "../access/access.js";
import { grants } from "../../../common/model/access/rights.js";
import { fillPage } from "../admin/listing.js";
import { checkKey, checkPage } from "../checks.js";
import type { ApiContext } from "../context.js";
import { diagnose, type Diagnosis } from "./diagnosis.js";
import { Pacer } from "./pacer.js";
import { SharedWork } from "./shared-work.js";
import { type Survey, Surveyor } from "./surveyor.js";

/** How many sets of rules keep their diagnosis of one survey. */
const DIAGNOSES_KEPT_MAX = 16;
const SCRAPE_WAIT_MS = 2000;
const SCRAPED_AGE_MS_MAX = 120_000;
const NAME_TOKEN = "from/";

/** For a list in an order that changes, whose token is a position. */
function pageAt<Schema extends typeof FindingSchema | typeof GroupSummarySchema>(
  schema: Schema,
  all: readonly MessageShape<Schema>[],
  { size, token }: Page,
): { items: MessageShape<Schema>[]; nextPageToken: string } {
  if (!/^\d{0,9}$/.test(token)) throw invalidPageToken(token);
  const first = Number(token);
  const { items, nextPageToken } = fillPage(schema, all.slice(first, first + size + 1), size, () => "more");
  return { items, nextPageToken: nextPageToken && String(first + items.length) };
}

/** For a list that is sorted by `keyOf`. */
function pageFrom<Schema extends typeof TopicSummarySchema | typeof GroupSummarySchema>(
  schema: Schema,
  all: readonly MessageShape<Schema>[],
  { size, token }: Page,
  keyOf: (item: MessageShape<Schema>) => string,
): { items: MessageShape<Schema>[]; nextPageToken: string } {
  if (token !== "" && !token.startsWith(NAME_TOKEN)) throw invalidPageToken(token);
  const from = token.slice(NAME_TOKEN.length);
  const first = all.findIndex((item) => keyOf(item) >= from);
  return fillPage(
    schema,
    first < 0 ? [] : all.slice(first, first + size + 1),
    size,
    (item) => NAME_TOKEN + keyOf(item),
  );
}

/** A space sorts before every character of a name. */
function groupKey({ group }: GroupSummary): string {
  return `${group!.topic} ${group!.name}`;
}

/** The Admin service's operations that show the diagnosis. */
export class DiagnosisApi {
  private readonly surveys: SharedWork<Survey>;
  private readonly diagnoses: WeakMap<Survey, Map<string, Promise<Diagnosis>>> = new WeakMap();
  private scraped: { diagnosis: Diagnosis; atMs: number } | undefined;

  constructor(
    private readonly context: ApiContext,
    private readonly clock: Clock,
  ) {
    const surveyor = new Surveyor(context, clock);
    this.surveys = new SharedWork(clock, () => surveyor.survey());
    context.directory.watchDefinitions((): void => this.noteChange());
  }

  noteChange(): void {
    this.surveys.noteChange();
  }

  async diagnose(
    principal: Principal,
    request: DiagnoseRequest,
  ): Promise<MessageInitShape<typeof DiagnoseResponseSchema>> {
    const page = checkPage(request);
    const { severity, summary, findings, totals, timeMs } = await this.diagnosisFor(principal);
    const { items, nextPageToken } = pageAt(FindingSchema, findings, page);
    return {
      severity,
      summary,
      totals,
      nextPageToken,
      findings: items,
      findingCount: findings.length,
      surveyedAtMs: BigInt(Math.floor(timeMs)),
      serverAddress: this.context.address,
    };
  }

  async listTopicSummaries(
    principal: Principal,
    request: ListTopicSummariesRequest,
  ): Promise<{ topics: TopicSummary[]; nextPageToken: string; total: number }> {
    const page = checkPage(request);
    checkKey("search", request.search);
    const matches = textMatcher(request.search);
    const all = (await this.diagnosisFor(principal)).topics.filter(
      ({ topic, figures }) => matches(topic!.name) && !(request.delayedOnly && figures?.delayed === 0n),
    );
    const { items, nextPageToken } = pageFrom(TopicSummarySchema, all, page, ({ topic }) => topic!.name);
    return { topics: items, nextPageToken, total: all.length };
  }

  async listGroupSummaries(
    principal: Principal,
    request: ListGroupSummariesRequest,
  ): Promise<{ groups: GroupSummary[]; nextPageToken: string; total: number }> {
    const { topic, search, worstFirst } = request;
    const page = checkPage(request);
    checkKey("search", search);
    if (topic !== "") this.context.resolver.topic(topic);
    const matches = textMatcher(search);
    const { groups, worstGroups } = await this.diagnosisFor(principal);
    const all = (worstFirst ? worstGroups : groups).filter(
      (one) => (topic === "" || one.group!.topic === topic) && (search === "" || matches(groupKey(one))),
    );
    const { items, nextPageToken } = worstFirst
      ? pageAt(GroupSummarySchema, all, page)
      : pageFrom(GroupSummarySchema, all, page, groupKey);
    return { groups: items, nextPageToken, total: all.length };
  }

  /**
   * For a principal that may inspect the whole cluster. A scrape must not time out, so after a short wait it gets the
   * diagnosis of an earlier scrape, or none.
   */
  async recent(principal: Principal): Promise<Diagnosis | undefined> {
    const { clock } = this;
    const fresh = this.diagnosisFor(principal).then((diagnosis) => {
      this.scraped = { diagnosis, atMs: clock.monotonicMs() };
    });
    await within(clock, SCRAPE_WAIT_MS, fresh).catch((): void => undefined);
    const { scraped } = this;
    return scraped && clock.monotonicMs() - scraped.atMs < SCRAPED_AGE_MS_MAX ? scraped.diagnosis : undefined;
  }

  /** Callers with the same rules share one diagnosis, so it is made from the rules and not from the principal. */
  private async diagnosisFor(principal: Principal): Promise<Diagnosis> {
    const survey = await this.surveys.result();
    const rules = this.context.access.rulesOf(principal);
    const key = JSON.stringify(rules);
    const kept = this.diagnoses.get(survey) ?? new Map<string, Promise<Diagnosis>>();
    this.diagnoses.set(survey, kept);
    if (!kept.has(key)) {
      if (kept.size === DIAGNOSES_KEPT_MAX) kept.delete(kept.keys().next().value!);
      const maySee = (resource: Resource): boolean => rules.some((rule) => grants(rule, "inspect", resource));
      kept.set(key, diagnose(survey, maySee, new Pacer(this.clock)));
    }
    return kept.get(key)!;
  }
}
