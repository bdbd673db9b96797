import { checkFields, rule, type Rules } from "../../common/model/check.js";
import type { Logger } from "../../common/util/logger.js";
import { optionOf, type OptionsOf, serverSettingOf, settingsTakenBy } from "./config-settings.js";
import type { OptionType } from "./setting-types.js";

export interface ServerOptions extends OptionsOf<"startServer"> {
  /** A pino logger, or anything with its four methods. Default: no logs. */
  logger?: Logger | undefined;
}

function isLogger(value: unknown): boolean {
  const methods = value as Record<string, unknown> | null;
  return ["debug", "info", "warn", "error"].every((name: string): boolean => typeof methods?.[name] === "function");
}

const RULES = {
  ...Object.fromEntries(
    settingsTakenBy("startServer").map((name) => [
      optionOf(name),
      (serverSettingOf(name).type as OptionType<unknown>).rule,
    ]),
  ),
  logger: rule("an object with the methods debug, info, warn and error", isLogger),
} as Rules<ServerOptions>;

export function checkServerOptions(options: ServerOptions): void {
  checkFields("the options of startServer", options, RULES);
}
