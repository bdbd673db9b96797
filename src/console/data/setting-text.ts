/** Settings as they are typed into a form. The spellings are those of the command's flags. */
import { GantryError } from "../../common/model/errors.js";
import {
  formatDuration,
  formatExactSize,
  isUnlimited,
  parseDuration,
  parseInteger,
  parseSize,
} from "../../common/model/quantities.js";
import { currentValue, type Setting, type SettingValue } from "../../common/model/settings.js";

export type Quantity = Pick<Setting, "label" | "unit" | "zeroWord">;

const UINT32_MAX = 2 ** 32 - 1;

/** Exact, so that `parseQuantity` reads it back. */
export function quantityText({ unit, zeroWord }: Quantity, value: number): string {
  if (value === 0 && zeroWord !== "") return zeroWord;
  return { count: String, duration: formatDuration, size: formatExactSize }[unit](value);
}

export function parseQuantity({ label, unit, zeroWord }: Quantity, text: string): number {
  if (zeroWord !== "" && isUnlimited(text)) return 0;
  try {
    return unit === "count"
      ? parseInteger(text, 0, UINT32_MAX)
      : { duration: parseDuration, size: parseSize }[unit](text);
  } catch (caught) {
    const { reason, hint } = GantryError.from(caught);
    throw new GantryError("INVALID_ARGUMENT", `${label}: ${reason}`, { hint });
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
