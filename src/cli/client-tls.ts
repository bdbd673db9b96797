// The TLS flags of client commands.
import { Option } from "commander";
import { parseBoolean } from "../common/model/quantities.js";
import type { TlsOptions } from "../client/index.js";
import { GantryError } from "../common/model/errors.js";
import { UsageError } from "./errors.js";
import { nonEmpty } from "./options.js";

export interface TlsFlags {
  tls?: boolean;
  tlsCa?: string;
  tlsCert?: string;
  tlsKey?: string;
  tlsServerName?: string;
}

export function tlsOptions(): Option[] {
  return [
    // GANTRY_TLS is read in `readTls`, because commander would take even "false" to mean on.
    new Option("--tls", "connect with TLS; each of the next four implies it (env: GANTRY_TLS)"),
    new Option("--tls-ca <file>", "the authority to trust, if it is not a public one")
      .env("GANTRY_TLS_CA")
      .argParser(nonEmpty),
    new Option("--tls-cert <file>", "a client certificate, for mutual TLS").env("GANTRY_TLS_CERT").argParser(nonEmpty),
    new Option("--tls-key <file>", "its private key").env("GANTRY_TLS_KEY").argParser(nonEmpty),
    new Option("--tls-server-name <name>", "the name in the servers' certificates")
      .env("GANTRY_TLS_SERVER_NAME")
      .argParser(nonEmpty),
  ];
}

export async function readTls({ tls, tlsCa, tlsCert, tlsKey, tlsServerName }: TlsFlags): Promise<TlsOptions | false> {
  if (!tlsCert !== !tlsKey) throw new UsageError("A client certificate needs both --tls-cert and --tls-key.");
  // An empty value usually comes from a broken template. Taking it for "off" would send messages in the clear.
  if (process.env.GANTRY_TLS === "" && !tls)
    throw new UsageError("GANTRY_TLS is empty. Set it to true or false, or remove it.");
  try {
    if (!(tls || tlsCa || tlsCert || tlsServerName || parseBoolean(process.env.GANTRY_TLS ?? "false"))) return false;
    const { badFile, readKeyFile } = await import("../common/rpc/server/tls/watched-files.js");
    const read = async (flag: string, path: string | undefined): Promise<string | undefined> => {
      if (!path) return undefined;
      const text = await readKeyFile({ flag, path });
      if (text.includes("-----BEGIN ")) return text;
      throw badFile({ flag, path }, "is not in PEM form", "It should start with -----BEGIN.");
    };
    const [ca, cert, key] = await Promise.all([
      read("--tls-ca", tlsCa),
      read("--tls-cert", tlsCert),
      read("--tls-key", tlsKey),
    ]);
    return { ca, cert, key, serverName: tlsServerName };
  } catch (caught) {
    throw caught instanceof GantryError ? new UsageError(caught.message) : caught;
  }
}
