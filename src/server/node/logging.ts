import { pino, stdSerializers, stdTimeFunctions } from "pino";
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

/** How much of the log may wait for a reader that is behind. */
const BACKLOG_BYTES_MAX = 4 * 1024 * 1024;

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

/**
 * Logs to stderr. A line is written at once if stderr has room, so the lines before a crash are not lost. A reader that
 * has stopped must not freeze the server: lines then wait in memory, and past a limit they are dropped and counted.
 */
export function createLogger({ level, format }: LogOptions): Logger {
  const { stderr } = process;
  const terminal = stderr.isTTY === true;
  const asText = format === "text" || (format === "auto" && terminal);
  const coloured = terminal && stderr.hasColors();
  const formatLine = (json: string): string =>
    asText ? formatText(JSON.parse(json) as LogRecord, coloured) : printable(json.trimEnd());
  let dropped = 0;
  const logger = pino(
    {
      level,
      timestamp: stdTimeFunctions.isoTime,
      formatters: { level: (label) => ({ level: label }), log: spellOutErrors },
      ...(asText ? { base: null } : {}),
    },
    {
      write(line: string): void {
        if (stderr.writableLength > BACKLOG_BYTES_MAX) dropped++;
        else stderr.write(`${formatLine(line)}\n`);
      },
    },
  );
  stderr.on("drain", (): void => {
    if (dropped > 0) logger.error({ lines: dropped }, "Dropped log lines, because the log was not being read");
    dropped = 0;
  });
  // A log that cannot be written, as on a full disk, must not stop the server.
  stderr.on("error", () => undefined);
  return logger;
}
