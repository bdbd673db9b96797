// The flags and the report lines of topic and group settings. Both follow from what the .proto files declare.
import { type Command, Option } from "commander";
import { formatSetting, type Setting, type SettingValue } from "../../common/model/settings.js";
import { formatDuration, formatSize, parseBoolean } from "../../common/model/quantities.js";
import { argument, choice, inRange, listOf, nonEmpty, orUnlimited, type Parser } from "../options.js";

/** A longer list is shown in the help by its two ends. */
const DEFAULTS_LISTED_MAX = 3;

export function showSetting(setting: Setting, value: SettingValue): string {
  return formatSetting(setting, value, { duration: formatDuration, size: formatSize });
}

function showDefault(setting: Setting): string | undefined {
  const value = setting.defaultValue;
  if (typeof value !== "object" || value.length <= DEFAULTS_LISTED_MAX)
    return value === undefined ? undefined : showSetting(setting, value);
  return `${showSetting(setting, value[0]!)} to ${showSetting(setting, value.at(-1)!)}`;
}

function numberParser(setting: Setting): Parser<number> {
  return setting.zeroWord === "" ? inRange(setting) : orUnlimited(inRange(setting));
}

/** For a list, it parses one item. */
export function valueParser(setting: Setting): Parser<SettingValue> {
  const { kind, choices } = setting;
  if (kind === "number" || kind === "numbers") return numberParser(setting);
  if (kind === "choice") return choice(...choices);
  return kind === "boolean" ? argument(parseBoolean) : nonEmpty;
}

function optionOf(setting: Setting): Option {
  const { flag, kind, unit, choices, help, zeroWord, change } = setting;
  const shownDefault = showDefault(setting);
  const description = [
    help,
    change === "increase only" && "it can only grow",
    zeroWord !== "" && zeroWord !== shownDefault && `"${zeroWord}" sets no limit`,
    shownDefault !== undefined && `default ${shownDefault}`,
  ];
  const option = (value: string): Option => new Option(`${flag} <${value}>`, description.filter(Boolean).join("; "));
  const number = unit === "count" ? "n" : unit;
  const parse = valueParser(setting);
  if (kind === "numbers") return option(`${number},…`).argParser(listOf(parse));
  const placeholders = { number, choice: choices.join("|"), boolean: "true|false", text: "name", message: "" };
  return option(placeholders[kind]).argParser(parse);
}

/** An `update` command gets no flag for a setting that is fixed at creation. */
export function addSettingFlags(command: Command, settings: readonly Setting[]): Command {
  for (const setting of settings) {
    if (command.name() === "create" || setting.change !== "never") command.addOption(optionOf(setting));
  }
  return command;
}

/** The values of the flags, under the SDK's names. A flag that was not given is undefined. */
export function settingsFromFlags(settings: readonly Setting[], options: object): Record<string, unknown> {
  const flags = options as Record<string, unknown>;
  return Object.fromEntries(settings.map(({ key, flag }) => [key, flags[new Option(flag).attributeName()]]));
}

/** Values by label, for a report. A setting whose value is "none" is left out. */
export function settingFields(settings: readonly Setting[], values: object): Record<string, string> {
  const entries = settings.map((setting): [string, string] => {
    const value = (values as Record<string, SettingValue | undefined>)[setting.key];
    const isNone = value === undefined || (value === 0 && setting.zeroWord === "none");
    return [setting.label, isNone ? "" : showSetting(setting, value)];
  });
  return Object.fromEntries(entries);
}
