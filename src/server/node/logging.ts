import { destination, pino, stdSerializers, stdTimeFunctions } from "pino";
import type { Logger } from "../../common/util/logger.js";
import { printable } from "../../common/util/printable.js";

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

function formatValue(value: unknown): string {
  return typeof value === "string" && /^[\w./:@-]+$/.test(value) ? value : JSON.stringify(value);
}

function formatText({ time, level, msg, ...fields }: LogRecord, coloured: boolean): string {
  const label = level.toUpperCase().padEnd(5);
  const pairs = Object.entries(fields).map(([name, value]) => ` ${name}=${formatValue(value)}`);
  return `${time} ${coloured ? `\x1b[${LEVEL_COLOURS[level]}m${label}\x1b[0m` : label} ${printable(msg + pairs.join(""))}`;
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
  const formatLine = (json: string): string =>
    asText ? formatText(JSON.parse(json) as LogRecord, coloured) : printable(json.trimEnd());
  return pino(
    {
      level,
      timestamp: stdTimeFunctions.isoTime,
      formatters: { level: (label) => ({ level: label }), log: spellOutErrors },
      ...(asText ? { base: null } : {}),
    },
    { write: (line) => stderr.write(`${formatLine(line)}\n`) },
  );
}
