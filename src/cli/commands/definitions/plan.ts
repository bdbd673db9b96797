// Compares a file's definitions with a cluster's. Each is checked by the server's own rules, before anything changes.
import { create, type MessageInitShape } from "@bufbuild/protobuf";
import { Right, RuleSchema, type Rule as RuleProto } from "../../../../gen/gantry/v1/access_pb.js";
import { FilterParts } from "../../../../gen/gantry/v1/admin_pb.js";
import { type Group as GroupProto, GroupSchema } from "../../../../gen/gantry/v1/group_pb.js";
import { Edge, type PositionSchema } from "../../../../gen/gantry/v1/message_pb.js";
import { type Topic as TopicProto, TopicSchema } from "../../../../gen/gantry/v1/topic_pb.js";
import type { Client, Group, GroupSettings, Position, Rule, Topic, TopicSettings } from "../../../client/index.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { checkName, noSuchQueue } from "../../../common/model/names.js";
import {
  GROUP_SETTINGS,
  protoFields,
  type Setting,
  type SettingValue,
  TOPIC_SETTINGS,
} from "../../../common/model/settings.js";
import type { Resource } from "../../../server/api/access/access.js";
import { checkRules, isSameRule } from "../../../server/api/access/rules.js";
import { checkGroup, groupDifferences, newGroup, updatedGroup } from "../../../server/api/admin/group-settings.js";
import { checkTopic, newTopic, topicDifferences, updatedTopic } from "../../../server/api/admin/topic-settings.js";
import { checkCount, invalidField } from "../../../server/api/checks.js";
import { withKeyNames } from "../../field-names.js";
import { describeGroupName } from "../groups/group-selection.js";
import { groupUpdateLosses, topicUpdateLosses } from "../update-losses.js";
import {
  type Definitions,
  ENTRY_KEYS,
  groupInFile,
  principalInFile,
  type PrincipalSettings,
  topicInFile,
} from "./definitions-file.js";
import type { Entry, Problems } from "./yaml-reader.js";
import { describeRule, grants } from "../../../common/model/access/rights.js";

/** What a cluster has now, as far as the caller may see it. */
export interface Current {
  readonly topics: readonly Topic[];
  readonly groups: readonly Group[];
  /** An error if the caller may not list them. */
  readonly principals: readonly Required<PrincipalSettings>[] | GantryError;
}

export interface Change {
  readonly action: "create" | "update" | "delete";
  readonly kind: "topic" | "group" | "principal";
  readonly name: string;
  /** Set for a group. */
  readonly topic?: string;
  /** One line for each setting or rule that changes. */
  readonly details: readonly string[];
  /** What it would remove, worded for `confirm`. */
  losses?(client: Client): Promise<string[]> | string[];
  run(client: Client): Promise<unknown>;
}

interface Caller {
  readonly name: string;
  readonly rules: readonly Rule[];
}

function settingsToProto(settings: readonly Setting[], values: object): Record<string, unknown> {
  return protoFields(settings, ({ key }) => (values as Record<string, SettingValue | undefined>)[key]);
}

function topicProto(topic: TopicSettings): TopicProto {
  return create(TopicSchema, { name: topic.name, ...settingsToProto(TOPIC_SETTINGS, topic) });
}

function startProto(from: Position): MessageInitShape<typeof PositionSchema> {
  if (typeof from === "string")
    return { place: { case: "edge", value: from === "latest" ? Edge.LATEST : Edge.EARLIEST } };
  if (from instanceof Date) return { place: { case: "timeMs", value: BigInt(from.getTime()) } };
  const queues = Object.fromEntries(Object.entries(from).map(([queue, offset]) => [queue, BigInt(offset)]));
  return { place: { case: "offsets", value: { queues } } };
}

function groupProto(group: GroupSettings): GroupProto {
  const { name, topic, tags = [], filter: sql = "", from } = group;
  const start = from === undefined ? undefined : startProto(from);
  return create(GroupSchema, {
    name,
    topic,
    filter: { tags: [...tags], sql },
    start,
    ...settingsToProto(GROUP_SETTINGS, group),
  });
}

function ruleProto({ right, ...place }: Rule): RuleProto {
  return create(RuleSchema, { ...place, right: Right[right.toUpperCase() as keyof typeof Right] });
}

function rulesNotIn(rules: readonly Rule[], others: readonly Rule[]): Rule[] {
  const known = others.map(ruleProto);
  return rules.filter((rule) => !known.some((other) => isSameRule(ruleProto(rule), other)));
}

/** One line for each key that `asked` gives and `existing` has otherwise. */
function differences(existing: Record<string, unknown>, asked: Record<string, unknown>): string[] {
  const show = (value: unknown): string => (typeof value === "string" && value ? value : JSON.stringify(value));
  return Object.entries(asked)
    .filter(([key, value]) => value !== undefined && show(value) !== show(existing[key]))
    .map(([key, value]) => `${key}: ${show(existing[key])} -> ${show(value)}`);
}

function groupKey({ topic, name }: GroupSettings): string {
  return `${topic}/${name}`;
}

export class Planner {
  /** Things worth saying that change nothing. */
  readonly notes: string[] = [];
  /** How many queues each topic will have. */
  private readonly queues: Map<string, number>;
  private queueCount: number;

  constructor(
    private readonly current: Current,
    private readonly caller: Caller,
    private readonly brokers: readonly string[],
    private readonly problems: Problems,
  ) {
    this.queues = new Map(current.topics.map(({ name, queues }) => [name, queues]));
    this.queueCount = current.topics.reduce((sum, { queues }) => sum + queues, 0);
  }

  /** With `prune`, what a section of the file leaves out is deleted. A section that is absent deletes nothing. */
  plan({ topics, groups, principals }: Definitions, prune: boolean): Change[] {
    const byName = ({ name }: { name: string }): string => name;
    const knownPrincipals = this.current.principals instanceof GantryError ? [] : this.current.principals;
    const topicPart = this.compare(topics, this.current.topics, byName, LIMITS.topics, this.topicChange.bind(this));
    if (prune) for (const { name } of topicPart.unlisted) this.queues.delete(name);
    const groupPart = this.compare(groups, this.current.groups, groupKey, LIMITS.groups, this.groupChange.bind(this));
    const principalPart = this.compare(
      principals,
      knownPrincipals,
      byName,
      LIMITS.principals,
      this.principalChange.bind(this),
    );
    const deletions = [
      ...groupPart.unlisted.map((group) => this.groupDeletion(group)),
      ...topicPart.unlisted.map(({ name }) => this.topicDeletion(name)),
      ...principalPart.unlisted.map(({ name }) => this.principalDeletion(name)),
    ];
    const changes = [...topicPart.changes, ...groupPart.changes, ...principalPart.changes];
    if (!prune) {
      if (deletions.length > 0)
        this.notes.push(`Not in the file, and left alone: ${deletions.length}. To see them, add --prune --dry-run.`);
      return changes;
    }
    for (const { kind, name, topic } of deletions) {
      const resource = { topic: { topic: name }, group: { topic, group: name }, principal: {} }[kind];
      if (kind === "principal" && name === this.caller.name)
        this.problems.add("--prune", `it would delete principal ${quote(name)}, which you are. Add it to the file.`);
      else if (!this.mayAdminister(resource))
        this.problems.add("--prune", `you may not delete ${kind} ${quote(name)}. Add it to the file.`);
    }
    return [...changes, ...deletions];
  }

  private compare<Asked, Known extends Asked>(
    entries: readonly Entry<Asked>[] | undefined,
    existing: readonly Known[],
    keyOf: (item: Asked) => string,
    countMax: number,
    changeOf: (asked: Asked, known: Known | undefined) => Change | undefined,
  ): { changes: Change[]; unlisted: Known[] } {
    const unlisted = new Map(entries ? existing.map((item) => [keyOf(item), item]) : []);
    const seen = new Map<string, Entry<Asked>>();
    const changes: Change[] = [];
    for (const entry of entries ?? []) {
      const key = keyOf(entry.value);
      const known = unlisted.get(key);
      unlisted.delete(key);
      try {
        const first = seen.get(key);
        if (first) throw invalidField("name", `${quote(key)} is also at ${first.originOf()}`, "Keep one of the two.");
        seen.set(key, entry);
        checkCount("name", seen.size + unlisted.size, countMax, "such entries");
        const change = changeOf(entry.value, known);
        if (change) changes.push(change);
      } catch (caught) {
        if (!(caught instanceof GantryError)) throw caught;
        const property = caught.field
          ?.replace(/[.[].*/, "")
          .replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
        const origin = entry.originOf(caught.code === "INVALID_FILTER" ? "filter" : property);
        this.problems.add(origin, withKeyNames(caught, ENTRY_KEYS));
      }
    }
    return { changes, unlisted: [...unlisted.values()] };
  }

  private topicChange(given: TopicSettings, known: Topic | undefined): Change | undefined {
    const { name } = given;
    // A topic moves with its shard when a broker is drained, and the file must still apply afterwards.
    const hasMoved = known?.broker !== undefined && given.broker !== undefined && given.broker !== known.broker;
    if (hasMoved)
      this.notes.push(
        `Topic ${quote(name)} stays on broker ${quote(known.broker!)}: "broker" counts only at creation.`,
      );
    const topic = hasMoved ? { ...given, broker: known.broker } : given;
    this.queues.set(name, known?.queues ?? LIMITS.queuesPerTopic);
    const asked = checkTopic(topicProto(topic));
    const result = known
      ? updatedTopic(topicProto(known), asked)
      : newTopic(asked, this.brokers.length === 1 ? this.brokers[0] : "");
    this.queues.set(name, result.queues!);
    checkCount(
      "queues",
      (this.queueCount += result.queues! - (known?.queues ?? 0)),
      LIMITS.queues,
      "queues in the cluster",
    );
    if (known && topicDifferences(topicProto(known), asked).length === 0) return undefined;
    this.checkRight({ topic: name });
    if (!known) {
      if (topic.routing === "single" && !this.brokers.includes(result.broker))
        throw invalidField(
          "broker",
          "a topic with single routing needs one of the cluster's brokers",
          `Use one of: ${this.brokers.join(", ")}`,
        );
      return { action: "create", kind: "topic", name, details: [], run: ({ admin }) => admin.createTopic(topic) };
    }
    return {
      ...{ action: "update", kind: "topic", name },
      details: differences(topicInFile(known), topicInFile(topic)),
      losses: ({ admin }) => topicUpdateLosses(admin, name, topic),
      run: ({ admin }) => admin.updateTopic(topic),
    };
  }

  private groupChange(group: GroupSettings, known: Group | undefined): Change | undefined {
    const { name, topic, from } = group;
    const asked = checkGroup(groupProto({ tags: known?.tags, filter: known?.filter, ...group }));
    const queues = this.queues.get(topic);
    if (queues === undefined)
      throw invalidField("topic", `there would be no topic ${quote(topic)}`, 'Add it under "topics:".');
    if (!known) {
      newGroup(asked);
      if (typeof from === "object" && !(from instanceof Date))
        for (const queue of Object.keys(from).map(Number))
          if (queue >= queues) throw noSuchQueue(topic, queue, queues, "from");
      this.checkRight({ topic, group: name });
      return {
        action: "create",
        kind: "group",
        name,
        topic,
        details: [],
        run: ({ admin }) => admin.createGroup(group),
      };
    }
    updatedGroup(groupProto(known), asked, FilterParts.BOTH);
    if (groupDifferences(groupProto(known), asked).length === 0) return undefined;
    this.checkRight({ topic, group: name });
    return {
      ...{ action: "update", kind: "group", name, topic },
      details: differences(groupInFile(known), groupInFile(group)),
      losses: async ({ admin }) => groupUpdateLosses(await admin.describeGroup({ name, topic }), group),
      run: ({ admin }) => admin.updateGroup(group),
    };
  }

  private principalChange(
    principal: PrincipalSettings,
    known: Required<PrincipalSettings> | undefined,
  ): Change | undefined {
    if (this.current.principals instanceof GantryError) throw this.current.principals;
    const { name, rules = known?.rules ?? [], ...quota } = principal;
    checkName("principal", name);
    const asked = checkRules("rules", rules.map(ruleProto));
    if (name === this.caller.name && !asked.some((rule) => grants(rule, "admin", {})))
      throw invalidField(
        "rules",
        "they would take your own right to manage principals",
        "Apply the file as another admin.",
      );
    const [grant, revoke] = [rulesNotIn(rules, known?.rules ?? []), rulesNotIn(known?.rules ?? [], rules)];
    const before = principalInFile(known ?? { name, messagesPerSecond: 0, bytesPerSecond: 0 });
    const quotaLines = differences(before, principalInFile({ name, ...quota }));
    const lines = (word: string, list: Rule[]): string[] =>
      list.map((rule) => `${word} ${describeRule(ruleProto(rule))}`);
    const details = [...lines("grant", grant), ...lines("revoke", revoke), ...quotaLines];
    if (known && details.length === 0) return undefined;
    return {
      ...{ action: known ? "update" : "create", kind: "principal", name, details },
      losses: () => lines("revoke", revoke).map((line) => `${line} from principal ${quote(name)}`),
      async run({ access }): Promise<void> {
        if (!known) await access.createPrincipal({ name, rules });
        else if (grant.length + revoke.length > 0) await access.updatePrincipal({ name, grant, revoke });
        if (quotaLines.length > 0) await access.setQuota({ name, ...quota });
      },
    };
  }

  private topicDeletion(name: string): Change {
    return {
      ...{ action: "delete", kind: "topic", name, details: [] },
      losses: () => [`delete topic ${quote(name)} with its messages and groups`],
      run: ({ admin }) => admin.deleteTopic(name),
    };
  }

  private groupDeletion({ name, topic }: Group): Change {
    return {
      ...{ action: "delete", kind: "group", name, topic, details: [] },
      losses: () => [`delete ${describeGroupName({ name, topic })} with its progress and dead letters`],
      run: ({ admin }) => admin.deleteGroup({ name, topic }),
    };
  }

  private principalDeletion(name: string): Change {
    return {
      ...{ action: "delete", kind: "principal", name, details: [] },
      losses: () => [`delete principal ${quote(name)} and revoke its credentials`],
      run: ({ access }) => access.deletePrincipal(name),
    };
  }

  private mayAdminister(resource: Resource): boolean {
    return this.caller.rules.some((rule) => grants(ruleProto(rule), "admin", resource));
  }

  private checkRight(resource: Resource): void {
    if (this.mayAdminister(resource)) return;
    throw new GantryError("PERMISSION_DENIED", `Principal ${quote(this.caller.name)} has no right to change this.`, {
      hint: "Apply the file as a principal with admin on it.",
    });
  }
}
