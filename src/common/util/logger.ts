type LogMethod = (fields: Record<string, unknown>, text: string) => void;

/** The part of pino that the core uses. Users' text goes in `fields`, never in `text`. */
export interface Logger {
  debug: LogMethod;
  info: LogMethod;
  warn: LogMethod;
  error: LogMethod;
}

const ignore: LogMethod = () => undefined;

export const silentLogger: Logger = { debug: ignore, info: ignore, warn: ignore, error: ignore };
