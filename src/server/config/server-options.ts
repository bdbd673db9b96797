import { GantryError, quote } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import { parseAddress } from "../../common/rpc/address.js";
import { isSegmentSize, SHARDS_MAX } from "./config-settings.js";
import type { SecurityOptions } from "../node/security.js";

export interface ServerOptions extends SecurityOptions {
  /** Where messages are stored. Default: a temporary directory, which `close` removes. */
  data?: string | undefined;
  /** HOST:PORT. Default: a free port on 127.0.0.1. */
  listen?: string | undefined;
  /** The HOST:PORT that clients are told to use. Default: whichever address they reached the server by. */
  advertise?: string | undefined;
  /** HOST:PORT for the console, /metrics and probes; port 0 picks one. Default: no HTTP port. */
  http?: string | undefined;
  /** HOST:PORT for RocketMQ's gRPC clients; port 0 picks one. Default: no gateway. */
  rocketmq?: string | undefined;
  /** RocketMQ namespaces whose topics keep their plain names. Default: "orders" in "shop" is "shop.orders". */
  rocketmqIgnoreNamespaces?: readonly string[] | undefined;
  /** The size of each file of the log: a multiple of 8 KiB, from 64 KiB to 1 GiB. Default 16 MiB. */
  segmentBytes?: number | undefined;
  /** How many logs a new data directory spreads its queues over, from 1 to 64. Default 1. */
  shards?: number | undefined;
  /** Creates a topic on its first use. Default true. */
  autoCreateTopics?: boolean | undefined;
  /** A pino logger, or anything with its four methods. Default: no logs. */
  logger?: Logger | undefined;
}

function isIntegerIn(value: unknown, min: number, max: number): value is number {
  return Number.isInteger(value) && (value as number) >= min && (value as number) <= max;
}

function isLogger(value: unknown): boolean {
  const methods = value as Record<string, unknown> | null;
  return ["debug", "info", "warn", "error"].every((name: string): boolean => typeof methods?.[name] === "function");
}

const PATH = { expected: "a path", holds: (value: unknown) => typeof value === "string" && value !== "" };
const ADDRESS = {
  expected: "HOST:PORT",
  holds: (value: unknown) => typeof value === "string" && !!parseAddress(value),
};
const SWITCH = { expected: "true or false", holds: (value: unknown) => typeof value === "boolean" };

const RULES: Record<keyof ServerOptions, { expected: string; holds(value: unknown): boolean }> = {
  data: PATH,
  listen: ADDRESS,
  http: ADDRESS,
  advertise: {
    expected: "HOST:PORT, with a port above 0",
    holds: (value: unknown) => typeof value === "string" && parseAddress(value).port > 0,
  },
  rocketmq: ADDRESS,
  rocketmqIgnoreNamespaces: {
    expected: "an array of names",
    holds: (value: unknown) => Array.isArray(value) && value.every((name) => typeof name === "string"),
  },
  segmentBytes: {
    expected: "a multiple of 8 KiB, from 64 KiB to 1 GiB",
    holds: (value: unknown) => typeof value === "number" && isSegmentSize(value),
  },
  shards: {
    expected: `a whole number from 1 to ${SHARDS_MAX}`,
    holds: (value: unknown) => isIntegerIn(value, 1, SHARDS_MAX),
  },
  autoCreateTopics: SWITCH,
  clusterKey: PATH,
  tlsDir: PATH,
  tlsCert: PATH,
  tlsKey: PATH,
  tlsCa: PATH,
  tlsRequireClientCert: SWITCH,
  insecure: SWITCH,
  allowPlaintext: SWITCH,
  logger: { expected: "an object with the methods debug, info, warn and error", holds: isLogger },
};

export function checkServerOptions(options: ServerOptions): void {
  const hint = `The options are ${Object.keys(RULES).join(", ")}.`;
  if (typeof options !== "object" || options === null) {
    throw new GantryError("INVALID_ARGUMENT", "startServer takes an object of options.", { hint });
  }
  for (const [name, value] of Object.entries(options)) {
    if (!Object.hasOwn(RULES, name)) {
      throw new GantryError("INVALID_ARGUMENT", `startServer has no option ${quote(name)}.`, { hint });
    }
    const rule = RULES[name as keyof ServerOptions];
    if (value === undefined || rule.holds(value)) continue;
    throw new GantryError("INVALID_ARGUMENT", `The option ${name} must be ${rule.expected}.`, {
      hint: "Change it, or leave it out.",
    });
  }
}
