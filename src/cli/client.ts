// What every client command shares: where the server is, and a client that is always closed.
import { type Command, Option } from "commander";
import { badValue, parseBoolean } from "../common/model/quantities.js";
import { checkedAddress } from "../common/rpc/address.js";
import type { Client, ConnectOptions } from "../client/index.js";
import { GantryError } from "../common/model/errors.js";
import { aimAdvice, shellWord } from "../common/model/reports/commands.js";
import { DEFAULTS } from "../common/model/limits.js";
import { readTls, type TlsFlags, tlsOptions } from "./client-tls.js";
import { UsageError } from "./errors.js";
import { argument, inRange } from "./options.js";

export interface ClientOptions extends TlsFlags {
  /** Addresses with commas between them. */
  server?: string;
  token?: string;
  allowPlaintext?: boolean;
  /** Whether to go to the addresses that brokers advertise. */
  direct?: boolean;
  /** In milliseconds. */
  timeout?: number;
  json?: boolean;
}

/** Long enough for a server that a script has just started, and short enough for a person who mistyped a port. */
const CONNECT_TIMEOUT_MS = 1000;

/** An empty variable counts as unset. */
function parseDirect(text: string): boolean {
  return text === "" || parseBoolean(text);
}

function parseServers(text: string): string {
  // Falling back to the default could send the command to the wrong server.
  if (text === "") throw badValue(text, "is empty", `Give HOST:PORT, or leave it out for ${DEFAULTS.address}.`);
  return text.split(",").map(checkedAddress).join(",");
}

export function clientOptions(): Option[] {
  return [
    new Option("-s, --server <host:port>", `the server, or several with commas; default ${DEFAULTS.address}`)
      .env("GANTRY_SERVER")
      .argParser(argument(parseServers)),
    new Option("--token <token>", "the access token").env("GANTRY_TOKEN"),
    new Option("--direct <true|false>", "false stays with the addresses given, as behind a load balancer")
      .env("GANTRY_DIRECT")
      .argParser(argument(parseDirect)),
    ...tlsOptions(),
    // Its variable is read in `environmentAllowsPlaintext`, because commander would take even "false" to mean on.
    new Option("--allow-plaintext", "send the token beyond this machine without TLS (env: GANTRY_ALLOW_PLAINTEXT)"),
    new Option("--timeout <duration>", "how long a call keeps trying; default 30s").argParser(
      inRange({ unit: "duration", min: 1 }),
    ),
    new Option("--json", "print JSON, for scripts"),
  ];
}

export function addClientOptions(command: Command): Command {
  for (const option of clientOptions()) command.addOption(option.helpGroup("Common options:"));
  return command;
}

function environmentAllowsPlaintext(): boolean {
  try {
    return parseBoolean(process.env.GANTRY_ALLOW_PLAINTEXT || "false");
  } catch (caught) {
    throw new UsageError(`GANTRY_ALLOW_PLAINTEXT: ${(caught as Error).message}`);
  }
}

/** The addresses and the options for `connect`. */
export async function connectionOf(options: ClientOptions): Promise<[string[], ConnectOptions]> {
  return [
    (options.server ?? DEFAULTS.address).split(","),
    {
      token: options.token?.trim() || undefined,
      direct: options.direct,
      tls: await readTls(options),
      allowPlaintext: options.allowPlaintext ?? environmentAllowsPlaintext(),
      timeoutMs: options.timeout,
      connectTimeoutMs: CONNECT_TIMEOUT_MS,
    },
  ];
}

/** Loads the SDK only now, so that help and usage errors are quick. */
async function openClient(options: ClientOptions): Promise<Client> {
  const { connect } = await import("../client/index.js");
  return connect(...(await connectionOf(options)));
}

export async function withClient<Result>(
  options: ClientOptions,
  use: (client: Client) => Promise<Result>,
): Promise<Result> {
  const client = await openClient(options);
  try {
    return await use(client);
  } catch (caught) {
    if (!(caught instanceof GantryError) || !caught.hint) throw caught;
    const { code, wording, retryable, outcomeUnknown } = caught;
    const hint = aimAdvice(caught.hint, routeFlags(options));
    throw hint === caught.hint
      ? caught
      : new GantryError(code, wording.reason, { hint, retryable, outcomeUnknown, cause: caught });
  } finally {
    await client.close();
  }
}

/** The flags with which a suggested command reaches the same server as this one. */
export function routeFlags({ server, direct }: ClientOptions): string[] {
  const implied = server === undefined || server === (process.env.GANTRY_SERVER || DEFAULTS.address);
  return implied ? [] : ["--server", server, ...(direct === false ? ["--direct", "false"] : [])];
}

/** A command to suggest, aimed at the same server as this one. */
export function commandLine(options: ClientOptions, ...words: (string | number)[]): string {
  return ["gantry", ...words, ...routeFlags(options)].map(String).map(shellWord).join(" ");
}
