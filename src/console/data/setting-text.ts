/** Settings as they are typed into a form. The spellings are those of the command's flags. */
import { GantryError } from "../../common/model/errors.js";
import {
  formatDuration,
  formatExactSize,
  isUnlimited,
  parseInRange,
  type Range,
} from "../../common/model/quantities.js";
import { currentValue, type Setting, type SettingValue } from "../../common/model/settings.js";

export interface Quantity extends Range {
  readonly label: string;
  /** The word for 0, if 0 means "no limit". */
  readonly zeroWord?: string;
}

/** Exact, so that `parseQuantity` reads it back. */
export function quantityText({ unit, zeroWord = "" }: Quantity, value: number): string {
  if (value === 0 && zeroWord !== "") return zeroWord;
  return { count: String, duration: formatDuration, size: formatExactSize }[unit](value);
}

export function parseQuantity(quantity: Quantity, text: string): number {
  if (quantity.zeroWord && isUnlimited(text)) return 0;
  try {
    return parseInRange(text, quantity);
  } catch (caught) {
    const { reason, hint } = GantryError.from(caught);
    throw new GantryError("INVALID_ARGUMENT", `${quantity.label}: ${reason}`, { hint });
  }
}

export function settingText(setting: Setting, value: SettingValue | undefined): string {
  if (typeof value === "object") return value.map((one) => quantityText(setting, one)).join(", ");
  return typeof value === "number" ? quantityText(setting, value) : String(value ?? "");
}

function parseSetting(setting: Setting, text: string): SettingValue {
  if (setting.kind === "number") return parseQuantity(setting, text);
  if (setting.kind === "numbers") return text.split(",").map((part) => parseQuantity(setting, part.trim()));
  return setting.kind === "boolean" ? text === "true" : text;
}

export type Texts = Readonly<Record<string, string | undefined>>;

/**
 * By key, the settings whose text differs from that of `current`. The rest are not sent, so they cannot undo what
 * somebody else changed meanwhile. An empty field stands for the default.
 */
export function changedSettings(
  settings: readonly Setting[],
  texts: Texts,
  current: object,
): Record<string, SettingValue | undefined> {
  const changes = settings.flatMap((setting): [string, SettingValue | undefined][] => {
    const text = texts[setting.key]?.trim();
    if (text === undefined || text === settingText(setting, currentValue(setting, current))) return [];
    return [[setting.key, text === "" ? setting.defaultValue : parseSetting(setting, text)]];
  });
  return Object.fromEntries(changes);
}
