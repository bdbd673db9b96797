// The file that `gantry export` writes and `gantry apply` reads. Its keys follow from the settings that the protos declare.
import { stringify } from "yaml";
import type { Group, GroupSettings, Position, Principal, Rule, TopicSettings } from "../../../client/index.js";
import { GROUP_SETTINGS, type Setting, type SettingValue, TOPIC_SETTINGS } from "../../../common/model/settings.js";
import {
  badValue,
  formatDuration,
  formatExactSize,
  parseBoolean,
  parseInteger,
} from "../../../common/model/quantities.js";
import { readYamlFile } from "../../../server/config/yaml-file.js";
import { choice, integer, nonEmpty, orUnlimited, size } from "../../options.js";
import { parseStart } from "../../time.js";
import { valueParser } from "../setting-flags.js";
import { type Entry, type Field, type Fields, type Problems, YamlReader } from "./yaml-reader.js";

const FILE_BYTES_MAX = 64 * 1024 * 1024;
const SHAPE = 'Write lists under "topics:", "groups:" and "principals:". For an example, run: gantry export';

export interface PrincipalSettings {
  name: string;
  rules?: Rule[];
  /** 0 is no limit. */
  messagesPerSecond?: number;
  bytesPerSecond?: number;
}

/** A section that the file leaves out is undefined. */
export interface Definitions {
  topics?: Entry<TopicSettings>[];
  groups?: Entry<GroupSettings>[];
  principals?: Entry<PrincipalSettings>[];
}

/** A duration is written with its unit, so its key has none. */
function keyInFile(key: string): string {
  return key.replace(/Ms$/, "");
}

function exactly(setting: Setting, value: SettingValue): unknown {
  if (typeof value === "object") return value.map((one: number) => exactly(setting, one));
  if (typeof value !== "number") return value;
  if (value === 0 && setting.zeroWord !== "") return setting.zeroWord;
  return setting.unit === "count" ? value : { duration: formatDuration, size: formatExactSize }[setting.unit](value);
}

function settingsInFile(settings: readonly Setting[], values: object): Record<string, unknown> {
  const entries = settings.flatMap((setting: Setting): [string, unknown][] => {
    const value = (values as Record<string, SettingValue | undefined>)[setting.key];
    return value === undefined ? [] : [[keyInFile(setting.key), exactly(setting, value)]];
  });
  return Object.fromEntries(entries);
}

export function topicInFile(topic: TopicSettings): Record<string, unknown> {
  return { name: topic.name, ...settingsInFile(TOPIC_SETTINGS, topic) };
}

export function groupInFile(group: GroupSettings): Record<string, unknown> {
  const { name, topic, tags, filter, from } = group;
  const start = from instanceof Date ? from.toISOString() : from;
  return { name, topic, tags, filter, from: start, ...settingsInFile(GROUP_SETTINGS, group) };
}

export function principalInFile(principal: PrincipalSettings): Record<string, unknown> {
  const { name, rules, messagesPerSecond, bytesPerSecond } = principal;
  return {
    name,
    messagesPerSecond: messagesPerSecond === 0 ? "none" : messagesPerSecond,
    bytesPerSecond: bytesPerSecond === 0 ? "none" : bytesPerSecond && formatExactSize(bytesPerSecond),
    rules,
  };
}

/** Without its credentials. */
export function principalSettings({ name, rules, quota }: Principal): Required<PrincipalSettings> {
  return { name, rules, messagesPerSecond: quota?.messagesPerSecond ?? 0, bytesPerSecond: quota?.bytesPerSecond ?? 0 };
}

/** `paused: false` is left out, or applying the file would resume a group that an operator has paused since. */
export function exportedGroup(group: Group): Record<string, unknown> {
  const fields = groupInFile({ ...group, paused: group.paused || undefined });
  // The backoff goes on one line. As a YAML list, the default one would take fifteen.
  return { ...fields, backoff: (fields.backoff as string[]).join(", ") };
}

export function formatDefinitions(sections: Record<string, unknown[] | undefined>): string {
  return stringify(sections, { lineWidth: 0, aliasDuplicateObjects: false });
}

function settingFields(settings: readonly Setting[]): Fields {
  const entries = settings.map((setting: Setting): [string, Field] => {
    const parse = valueParser(setting);
    const read: Field["read"] = (yaml, node) =>
      setting.kind === "numbers" ? yaml.scalars(node, parse) : yaml.scalar(node, parse);
    return [keyInFile(setting.key), { property: setting.key, read }];
  });
  return Object.fromEntries(entries);
}

function plain(parse: (text: string) => unknown, isRequired: boolean = false): Field {
  return { read: (yaml, node) => yaml.scalar(node, parse), isRequired };
}

function parseFrom(text: string): Position {
  const start = parseStart(text);
  if (typeof start !== "number") return start;
  throw badValue(text, "is an offset without a queue", `Write each queue with its offset, as in {0: ${start}}.`);
}

const NAME: Field = plain(nonEmpty, true);

const TOPIC_FIELDS: Fields = { name: NAME, ...settingFields(TOPIC_SETTINGS) };

const GROUP_FIELDS: Fields = {
  name: NAME,
  topic: NAME,
  tags: { read: (yaml, node) => yaml.scalars(node, nonEmpty) },
  filter: plain((text) => text),
  from: { read: (yaml, node) => yaml.numbersByNumber(node, parseInteger) ?? yaml.scalar(node, parseFrom) },
  ...settingFields(GROUP_SETTINGS),
};

const RULE_FIELDS: Fields = {
  right: plain(choice("inspect", "send", "consume", "admin"), true),
  topic: plain(nonEmpty),
  group: plain(nonEmpty),
  cluster: plain(parseBoolean),
};

const PRINCIPAL_FIELDS: Fields = {
  name: NAME,
  messagesPerSecond: plain(orUnlimited(integer)),
  bytesPerSecond: plain(orUnlimited(size)),
  rules: { read: (yaml, node) => yaml.entries(node, RULE_FIELDS).map(({ value }) => value) },
};

export const ENTRY_KEYS: readonly string[] = Object.keys({ ...TOPIC_FIELDS, ...GROUP_FIELDS, ...PRINCIPAL_FIELDS });

const SECTIONS: Fields = {
  topics: { read: (yaml, node) => yaml.entries(node, TOPIC_FIELDS) },
  groups: { read: (yaml, node) => yaml.entries(node, GROUP_FIELDS) },
  principals: { read: (yaml, node) => yaml.entries(node, PRINCIPAL_FIELDS) },
};

/** What is wrong with single entries goes to `problems`. */
export async function readDefinitions(path: string, problems: Problems): Promise<Definitions> {
  const file = await readYamlFile(path, { name: "The file", flag: "-f", bytesMax: FILE_BYTES_MAX, shape: SHAPE });
  if (!file.contents) throw badValue(path, "is empty", SHAPE);
  return new YamlReader(file, problems).entry<Definitions>(file.contents, SECTIONS)?.value ?? {};
}
