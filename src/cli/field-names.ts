// Words the errors of the SDK and the server with the command's flags, or with the keys of a file of definitions.
import type { Command } from "commander";
import { type GantryError, withHint } from "../common/model/errors.js";
import { type FieldNamer, renameFields } from "../common/model/reports/field-names.js";

/** The flags that have other words than their fields. */
const OTHER_FLAGS: ReadonlyMap<string, string> = new Map([
  ["--lookup-keys", "--lookup-key"],
  ["--properties", "--property"],
  ["--queues", "--queue"],
  ["--messages-per-second", "--messages"],
  ["--bytes-per-second", "--bytes"],
  ["--copy-bytes-per-second", "--copy-rate"],
]);

function reword({ wording, localReason }: GantryError, nameOf: FieldNamer): string {
  return withHint(localReason ?? renameFields(wording.reason, nameOf), renameFields(wording.hint, nameOf));
}

/** The error's message, with each field that `command` has a flag for named as that flag. */
export function withFlagNames(error: GantryError, { options }: Command): string {
  const isTaken = (flag: string | undefined): boolean => options.some(({ long }) => long && long === flag);
  return reword(error, (flag) => [flag, OTHER_FLAGS.get(flag)].find(isTaken));
}

/** The error's message, with each field that is among a file's `keys` named as that key. */
export function withKeyNames(error: GantryError, keys: readonly string[]): string {
  return reword(error, (flag) => keys.find((key) => key.toLowerCase() === flag.replaceAll("-", "")));
}
