import { destination, pino, stdSerializers, stdTimeFunctions } from "pino";
import type { Logger } from "../../common/util/logger.js";

export interface LogOptions {
  level: "debug" | "info" | "warn" | "error" | "silent";
  format: "auto" | "text" | "json";
}

interface LogRecord extends Record<string, unknown> {
  time: string;
  level: "debug" | "info" | "warn" | "error";
  msg: string;
}

/** ANSI colour numbers. */
const LEVEL_COLOURS = { debug: 90, info: 32, warn: 33, error: 31 } as const;

/** JSON escapes the first 32 control characters. A terminal acts on these as well. */
function escapeRest(json: string): string {
  return json.replace(
    /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

function formatValue(value: unknown): string {
  return typeof value === "string" && /^[\w./:@-]+$/.test(value) ? value : JSON.stringify(value);
}

function formatText({ time, level, msg, ...fields }: LogRecord, coloured: boolean): string {
  const label = level.toUpperCase().padEnd(5);
  const pairs = Object.entries(fields).map(([name, value]) => ` ${name}=${formatValue(value)}`);
  return `${time} ${coloured ? `\x1b[${LEVEL_COLOURS[level]}m${label}\x1b[0m` : label} ${msg}${pairs.join("")}\n`;
}

/** pino would log an Error under any key but `err` as `{}`, without its message. */
function spellOutErrors(fields: Record<string, unknown>): Record<string, unknown> {
  return Object.fromEntries(
    Object.entries(fields).map(([name, value]) => [
      name,
      value instanceof Error && name !== "err" ? stdSerializers.err(value) : value,
    ]),
  );
}

/** Logs to stderr. Writes are synchronous, so that the lines before a crash are not lost. */
export function createLogger({ level, format }: LogOptions): Logger {
  const terminal = process.stderr.isTTY === true;
  const asText = format === "text" || (format === "auto" && terminal);
  const coloured = terminal && process.stderr.hasColors();
  const stderr = destination({ fd: 2, sync: true });
  // A log that cannot be written, as on a full disk, must not stop the broker.
  stderr.on("error", () => undefined);
  return pino(
    {
      level,
      timestamp: stdTimeFunctions.isoTime,
      formatters: { level: (label) => ({ level: label }), log: spellOutErrors },
      ...(asText ? { base: null } : {}),
    },
    { write: (line) => stderr.write(escapeRest(asText ? formatText(JSON.parse(line) as LogRecord, coloured) : line)) },
  );
}
