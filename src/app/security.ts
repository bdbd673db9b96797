import { BlockList, isIP } from "node:net";
import { type AccessRules, OPEN_ACCESS } from "../api/access.js";
import { GantryError } from "../model/errors.js";
import type { Logger } from "../model/logger.js";
import { parseAddress } from "../rpc/address.js";
import { ServerTls } from "../rpc/server-tls.js";

export interface SecurityOptions {
  /** The file that holds the cluster key. Turns authentication on. It is made if it is absent. */
  clusterKey?: string | undefined;
  /** A PEM file with the server's certificate, then any intermediates. Turns TLS on, for every listener. */
  tlsCert?: string | undefined;
  /** A PEM file with the certificate's private key. */
  tlsKey?: string | undefined;
  /** A PEM file with the authorities that sign the certificates of clients and of other nodes. */
  tlsCa?: string | undefined;
  /** Turns away clients that show no certificate signed by `tlsCa`. Default false. */
  tlsRequireClientCert?: boolean | undefined;
  /** Allows an address that others can reach although authentication is off. Default false. */
  insecure?: boolean | undefined;
}

const LOOPBACK = new BlockList();
LOOPBACK.addSubnet("127.0.0.0", 8, "ipv4");
LOOPBACK.addAddress("::1", "ipv6");

function isLoopback(host: string): boolean {
  if (isIP(host) === 0) return host.toLowerCase() === "localhost";
  return LOOPBACK.check(host, isIP(host) === 6 ? "ipv6" : "ipv4");
}

function needs(flag: string, other: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `${flag} needs ${other}.`, { hint: "Give both, or neither." });
}

async function openTls(options: SecurityOptions, logger: Logger): Promise<ServerTls | undefined> {
  const { tlsCert: cert, tlsKey: key, tlsCa: ca, tlsRequireClientCert: requireClientCert = false } = options;
  if (requireClientCert && ca === undefined) throw needs("--tls-require-client-cert", "--tls-ca");
  if (cert === undefined) {
    if (key === undefined && ca === undefined) return undefined;
    throw needs(key === undefined ? "--tls-ca" : "--tls-key", "--tls-cert");
  }
  if (key === undefined) throw needs("--tls-cert", "--tls-key");
  return ServerTls.open({ cert, key, ca, requireClientCert }, logger);
}

/** What all of one process's listeners and outgoing connections share. */
export class Security {
  /** Undefined without TLS. */
  readonly tls: ServerTls | undefined;
  readonly access: AccessRules = OPEN_ACCESS;
  private readonly insecure: boolean;
  private readonly logger: Logger;

  private constructor(tls: ServerTls | undefined, insecure: boolean, logger: Logger) {
    this.tls = tls;
    this.insecure = insecure;
    this.logger = logger;
  }

  static async open(options: SecurityOptions, logger: Logger): Promise<Security> {
    return new Security(await openTls(options, logger), options.insecure ?? false, logger);
  }

  /** Call it before binding any address. `flag` is the setting that gave the address. */
  checkListener(flag: string, address: string): void {
    if (isLoopback(parseAddress(address).host)) return;
    if (this.access.enforced) {
      if (!this.tls)
        this.logger.warn({ address }, "TLS is off: credentials and messages cross the network in the clear");
    } else if (this.insecure) {
      this.logger.warn({ address }, "Authentication is off: whoever reaches this address may do everything");
    } else {
      throw new GantryError("INVALID_ARGUMENT", `${flag} ${address} would let anyone on the network in.`, {
        hint: "Turn authentication on with --cluster-key FILE, listen on 127.0.0.1, or accept the risk with --insecure.",
      });
    }
  }

  close(): void {
    this.tls?.close();
  }
}
