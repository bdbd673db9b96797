/** Checks, merges and compares the settings of a topic or a group, by the rules that the .proto files declare. */
import type { Message } from "@bufbuild/protobuf";
import { quote } from "../../../common/model/errors.js";
import {
  currentValue,
  givenValue,
  protoFields,
  type Setting,
  type SettingValue,
} from "../../../common/model/settings.js";
import { fieldName, fieldValue, joinWords, type Wording, type Words, words } from "../../../common/model/wording.js";
import { checkCount, checkEnum, checkRange } from "../checks.js";

/** One setting in which a request and an existing topic or group disagree, with both values as text. */
export interface Difference {
  readonly setting: Setting;
  /** The setting's name in errors. */
  readonly field: string;
  readonly existing: Words;
  readonly asked: Words;
  /** False if no update can make this change. */
  readonly isAllowed: boolean;
}

/** Checks each value that a request gives against its bounds. */
export function checkSettings(settings: readonly Setting[], asked: Message): void {
  for (const { field, key, kind, min, max, maxCount } of settings) {
    const value = (asked as Record<string, unknown>)[key];
    if (kind === "choice") checkEnum(field.name, field.enum!, value as number);
    if (kind === "number") checkRange(field.name, value as number | bigint | undefined, min, max);
    if (kind === "numbers") {
      checkCount(field.name, (value as bigint[]).length, maxCount, "steps");
      for (const step of value as bigint[]) checkRange(field.name, step, min, max);
    }
  }
}

/** `base` with the settings that `asked` gives. A setting that neither gives takes its default. */
export function mergeSettings<Shape extends Message>(settings: readonly Setting[], base: Shape, asked: Shape): Shape {
  return { ...base, ...protoFields(settings, (setting) => givenValue(setting, asked) ?? currentValue(setting, base)) };
}

function show({ field, kind }: Setting, value: SettingValue | undefined): Words {
  if (value === undefined) return "none";
  if (typeof value === "number") return fieldValue(field.name, value);
  return kind === "text" || kind === "numbers" ? quote(String(value)) : String(value);
}

/** A setting that the request leaves out is no difference. */
export function settingDifferences(settings: readonly Setting[], existing: Message, asked: Message): Difference[] {
  return settings.flatMap((setting: Setting): Difference[] => {
    const [before, after] = [currentValue(setting, existing), givenValue(setting, asked)];
    if (after === undefined || String(after) === String(before)) return [];
    const { field, change } = setting;
    const isAllowed = change === "any" || (change === "increase only" && Number(after) > Number(before));
    return [{ setting, field: field.name, existing: show(setting, before), asked: show(setting, after), isAllowed }];
  });
}

export function describeDifferences(differences: readonly Difference[]): Wording {
  const each = differences.map(({ field, existing, asked }) => words`${fieldName(field)} is ${existing}, not ${asked}`);
  return joinWords(each, "; ");
}

/** Says why an update of a topic or a group cannot make this change. */
export function whyNotAllowed(owner: "topic" | "group", difference: Difference): Wording {
  return difference.setting.change === "never"
    ? words`it is fixed at creation (${describeDifferences([difference])})`
    : words`the ${owner} has ${difference.existing}, and the number can only grow`;
}
