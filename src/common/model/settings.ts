/**
 * The settings of topics and groups, as topic.proto and group.proto declare them. The server's checks, the SDK's
 * mapping, the command's flags and the console's views are loops over these lists, so none of them names a plain setting.
 */
import { type DescField, type DescMessage, getOption, hasOption, ScalarType } from "@bufbuild/protobuf";
import { GroupSchema } from "../../../gen/gantry/v1/group_pb.js";
import { setting as settingOption, SettingRule_Change } from "../../../gen/gantry/v1/options_pb.js";
import { TopicSchema } from "../../../gen/gantry/v1/topic_pb.js";

/** A setting's value as the SDK holds it. A choice is its word. */
export type SettingValue = number | readonly number[] | boolean | string;

export interface Setting {
  readonly field: DescField;
  /** Its property in a protobuf message and in the SDK, such as "ackTimeoutMs". */
  readonly key: string;
  /** Such as "Ack timeout". */
  readonly label: string;
  /** Such as "--ack-timeout". */
  readonly flag: string;
  readonly help: string;
  readonly kind: "number" | "numbers" | "boolean" | "choice" | "text" | "message";
  readonly unit: "count" | "duration" | "size";
  /** The words of an enum, from its value 1 on. */
  readonly choices: readonly string[];
  /** Undefined for text and messages. */
  readonly defaultValue: SettingValue | undefined;
  readonly min: number;
  readonly max: number;
  readonly maxCount: number;
  /** The word for 0, or empty unless 0 means "no limit". */
  readonly zeroWord: string;
  readonly change: "any" | "never" | "increase only";
}

const CHANGES: Record<SettingRule_Change, Setting["change"]> = {
  [SettingRule_Change.UNSPECIFIED]: "any",
  [SettingRule_Change.NEVER]: "never",
  [SettingRule_Change.INCREASE_ONLY]: "increase only",
};

function kindOf({ fieldKind, scalar }: DescField): Setting["kind"] {
  if (fieldKind === "list") return "numbers";
  if (fieldKind === "enum") return "choice";
  if (fieldKind === "message") return "message";
  if (scalar === ScalarType.BOOL) return "boolean";
  return scalar === ScalarType.STRING ? "text" : "number";
}

export function settingOf(field: DescField): Setting {
  const rule = getOption(field, settingOption);
  const kind = kindOf(field);
  const choices =
    field.enum?.values.slice(1).map(({ localName }) => localName.toLowerCase().replaceAll("_", "-")) ?? [];
  const numbers = rule.defaultValue.map(Number);
  const defaults: Partial<Record<Setting["kind"], SettingValue>> = {
    number: numbers[0] ?? 0,
    numbers,
    boolean: Boolean(numbers[0]),
    choice: choices[(numbers[0] ?? 1) - 1],
  };
  const words = field.name.replace(/_ms$/, "").split("_");
  return {
    field,
    key: field.localName,
    label: words.join(" ").replace(/^./, (first: string): string => first.toUpperCase()),
    flag: `--${words.join("-")}`,
    help: rule.help,
    kind,
    unit: field.name.endsWith("_ms") ? "duration" : field.name.endsWith("_bytes") ? "size" : "count",
    choices,
    defaultValue: defaults[kind],
    min: Number(rule.min),
    max: Number(rule.max ?? Number.MAX_SAFE_INTEGER),
    maxCount: rule.maxCount,
    zeroWord: rule.zeroWord,
    change: CHANGES[rule.change],
  };
}

function plainSettings({ fields }: DescMessage): Setting[] {
  return fields.filter((field) => hasOption(field, settingOption) && field.fieldKind !== "message").map(settingOf);
}

export const TOPIC_SETTINGS: readonly Setting[] = plainSettings(TopicSchema);
/** Without `filter` and `start`. Those two are messages, and each layer has its own code for them. */
export const GROUP_SETTINGS: readonly Setting[] = plainSettings(GroupSchema);

/** The value that a protobuf message gives, or undefined if it leaves the setting out. */
export function givenValue({ key, kind, choices }: Setting, message: object): SettingValue | undefined {
  const value = (message as Record<string, unknown>)[key];
  if (value === undefined || value === "") return undefined;
  if (Array.isArray(value)) return value.length > 0 ? value.map(Number) : undefined;
  if (kind === "choice") return choices[(value as number) - 1];
  return kind === "number" ? Number(value) : (value as boolean | string);
}

/** The value in force. A topic or group that was stored before the setting existed has the default. */
export function currentValue(setting: Setting, message: object): SettingValue | undefined {
  return givenValue(setting, message) ?? setting.defaultValue;
}

function toProto({ field, kind, choices }: Setting, value: SettingValue): unknown {
  if (kind === "choice") return choices.indexOf(value as string) + 1;
  if (field.scalar !== ScalarType.UINT64) return value;
  return kind === "numbers" ? (value as number[]).map(BigInt) : BigInt(value as number);
}

/** The fields of a protobuf message, for each setting that `valueOf` gives a value. */
export function protoFields(
  settings: readonly Setting[],
  valueOf: (setting: Setting) => SettingValue | undefined,
): Record<string, unknown> {
  const fields: Record<string, unknown> = {};
  for (const setting of settings) {
    const value = valueOf(setting);
    if (value !== undefined) fields[setting.key] = toProto(setting, value);
  }
  return fields;
}

export type UnitFormats = Record<"duration" | "size", (value: number) => string>;

/** A value as people read it. The command and the console each write durations and sizes in their own way. */
export function formatSetting(setting: Setting, value: SettingValue, formats: UnitFormats): string {
  if (typeof value === "object") return value.map((one: number) => formatSetting(setting, one, formats)).join(",");
  if (typeof value !== "number") return String(value);
  if (value === 0 && setting.zeroWord !== "") return setting.zeroWord;
  return setting.unit === "count" ? value.toLocaleString("en-US") : formats[setting.unit](value);
}
