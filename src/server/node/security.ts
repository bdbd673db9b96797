/** The TLS files, cluster keys and access rules that all of a process's listeners and outgoing connections share. */
import { existsSync } from "node:fs";
import type { Socket } from "node:net";
import { hostname } from "node:os";
import { Requirement } from "../../../gen/gantry/v1/access_pb.js";
import { type AccessRules, OPEN_ACCESS } from "../api/access/access.js";
import { AccessControl } from "../api/access/access-control.js";
import { UnsecuredCallers } from "../api/access/unsecured-callers.js";
import { type Clock, systemClock } from "../../common/util/clock.js";
import { GantryError } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import type { Principals } from "../../cluster/nameserver/metadata/principals.js";
import type { PeerCredentials } from "../../cluster/peers/peer-channel.js";
import { isLoopback, isWildcard, parseAddress } from "../../common/rpc/address.js";
import { checkTokenIsSafe } from "../../common/rpc/client/channel.js";
import { checkCarriesSecrets } from "../../common/rpc/plaintext.js";
import { ServerTls, type TlsPaths } from "../../common/rpc/server/tls/server-tls.js";
import { badFile, WatchedFiles } from "../../common/rpc/server/tls/watched-files.js";
import type { Options, SettingName } from "../config/config-settings.js";
import { clusterKeyFile, createClusterKey, parseClusterKeys } from "../data/cluster-key.js";
import { nodeFiles, writeCertificate } from "../data/tls-directory.js";

export type SecurityOptions = Options<
  Extract<SettingName, `tls${string}`> | "clusterKey" | "authRollout" | "insecure" | "allowPlaintext"
> & { clock?: Clock };

/** A certificate that the server makes for itself names the hosts in these settings. */
export interface KeyOptions extends Options<"advertise" | "listen" | "httpHosts"> {
  /** Other nodes already have the cluster key and the authority, so this node must not make new ones. */
  sharesKey?: boolean | undefined;
}

function needs(flag: string, other: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `${flag} needs ${other}.`, { hint: "Give both, or neither." });
}

async function openTlsDirectory(directory: string, options: KeyOptions, logger: Logger): Promise<Partial<TlsPaths>> {
  const { sharesKey = false, advertise, listen, httpHosts = [] } = options;
  const files = nodeFiles(directory);
  const missing = Object.values(files).filter((path) => !existsSync(path));
  if (missing.length === 0) return files;
  if (sharesKey || missing.length < Object.keys(files).length) {
    const hint = "Copy ca.pem, node.pem and node.key from the folder that gantry tls init wrote.";
    throw badFile({ flag: "--tls-dir", path: missing[0]! }, "does not exist", hint);
  }
  const dialled = [advertise, listen].flatMap((address) => (address ? parseAddress(address).host : []));
  const own = [hostname(), ...dialled, ...httpHosts].filter((host) => /^[\w.:-]+$/.test(host) && !isWildcard(host));
  const { ca, hosts } = await writeCertificate(directory, { hosts: own });
  logger.warn({ ca, hosts }, "Made a new TLS authority and certificate: clients need a copy of ca.pem");
  return files;
}

async function openTls(options: SecurityOptions & KeyOptions, logger: Logger): Promise<ServerTls | undefined> {
  const { tlsDir, tlsCert, tlsKey, tlsRequireClientCert: requireClientCert = false } = options;
  // An image names a folder for every start, so a certificate of the user's own takes its place.
  const usesDirectory = tlsDir !== undefined && tlsCert === undefined && tlsKey === undefined;
  const found = usesDirectory ? await openTlsDirectory(tlsDir, options, logger) : {};
  const [cert, key, ca] = [tlsCert ?? found.cert, tlsKey ?? found.key, options.tlsCa ?? found.ca];
  if (requireClientCert && ca === undefined) throw needs("--tls-require-client-cert", "--tls-ca");
  if (cert === undefined) {
    if (key === undefined && ca === undefined) return undefined;
    throw needs(key === undefined ? "--tls-ca" : "--tls-key", "--tls-cert");
  }
  if (key === undefined) throw needs("--tls-cert", "--tls-key");
  return ServerTls.open({ cert, key, ca, requireClientCert }, logger);
}

async function openClusterKeys(path: string, mayCreate: boolean, logger: Logger): Promise<WatchedFiles<string[]>> {
  const file = clusterKeyFile(path);
  if (mayCreate && (await createClusterKey(file))) {
    logger.warn({ file: path }, "Made a new cluster key: every node needs a copy, and gantry token bootstrap takes it");
  }
  return WatchedFiles.open([file], ([text]: string[]): string[] => parseClusterKeys(file, text!), logger);
}

function requirementOf(isOn: boolean, rollout: string | undefined): Requirement {
  if (!isOn) return Requirement.OFF;
  return rollout ? Requirement.OPTIONAL : Requirement.REQUIRED;
}

export class Security {
  readonly access: AccessRules;
  readonly allowPlaintext: boolean;
  private readonly control: AccessControl;
  private readonly insecure: boolean;

  private constructor(
    /** Undefined without TLS. */
    readonly tls: ServerTls | undefined,
    private readonly keys: WatchedFiles<string[]> | undefined,
    private readonly options: SecurityOptions,
    private readonly logger: Logger,
  ) {
    const { clock = systemClock, tlsRollout, authRollout } = options;
    const requirements = { tls: requirementOf(!!tls, tlsRollout), credential: requirementOf(!!keys, authRollout) };
    const unsecured = new UnsecuredCallers(requirements, clock, logger);
    this.control = new AccessControl(
      clock,
      authRollout && (authRollout === "clients" ? "clients" : "anyone"),
      unsecured,
    );
    this.access = keys ? this.control : { ...OPEN_ACCESS, unsecured };
    if (tlsRollout) {
      tls?.admitPlaintext((socket: Socket): void => {
        socket.once("close", unsecured.hold(`${socket.remoteAddress}:0`, "tls", `port ${socket.localPort}`));
      });
    }
    if (tlsRollout) logger.warn({ tlsRollout }, "TLS is being rolled out: plaintext is still accepted");
    if (authRollout)
      logger.warn(
        { authRollout },
        "Authentication is being rolled out: callers without a credential are still admitted",
      );
    this.insecure = options.insecure ?? false;
    this.allowPlaintext = options.allowPlaintext ?? false;
    this.control.setClusterKeys(keys?.value ?? []);
    keys?.onChange((): void => this.control.setClusterKeys(keys.value));
  }

  static async open(options: SecurityOptions & KeyOptions, logger: Logger): Promise<Security> {
    const { clusterKey, tlsRollout, authRollout } = options;
    // Every node of a running cluster must get the same key and authority, so none makes its own.
    const sharesKey = options.sharesKey ?? (tlsRollout ?? authRollout) !== undefined;
    if (authRollout && clusterKey === undefined) throw needs("--auth-rollout", "--cluster-key");
    const tls = await openTls({ ...options, sharesKey }, logger);
    if (tlsRollout && !tls) throw needs("--tls-rollout", "--tls-dir");
    try {
      const keys = clusterKey === undefined ? undefined : await openClusterKeys(clusterKey, !sharesKey, logger);
      return new Security(tls, keys, options, logger);
    } catch (caught) {
      tls?.close();
      throw caught;
    }
  }

  readonly credentials: PeerCredentials = () => ({
    token: this.options.authRollout === "accept" ? undefined : this.keys?.value[0],
    tls: this.tls && this.options.tlsRollout !== "accept" ? { context: this.tls.context } : undefined,
    allowPlaintext: this.allowPlaintext,
  });

  /** Call it before the node takes calls. Returns the function that stops following. */
  follow(principals: Principals): () => void {
    if (!this.access.enforced && !this.insecure && principals.records.size > 0) {
      throw new GantryError("INVALID_ARGUMENT", "This cluster has principals, but authentication is off.", {
        hint: "Give --cluster-key FILE, or let everybody in with --insecure.",
      });
    }
    return this.control.follow(principals);
  }

  /** Call it before binding any address. `flag` is the setting that gave the address. */
  checkListener(flag: string, address: string): void {
    if (isLoopback(parseAddress(address).host)) return;
    if (this.access.enforced && !this.access.admitsAnonymous) {
      const tls = this.options.tlsRollout ? undefined : this.tls;
      const remedy =
        "Make certificates with: gantry tls init --out DIR --hosts NAME,… Then give --tls-dir DIR, and no --tls-rollout.";
      checkCarriesSecrets(address, { tls, allowPlaintext: this.allowPlaintext }, `${flag}: tokens and keys`, remedy);
      if (!tls) this.logger.warn({ address }, "TLS is off: credentials and messages cross the network in the clear");
    } else if (this.insecure) {
      this.logger.warn({ address }, "Authentication is off: whoever reaches this address may do everything");
    } else if (this.access.admitsAnonymous) {
      throw new GantryError(
        "INVALID_ARGUMENT",
        `With --auth-rollout, ${flag} ${address} lets anyone on the network in.`,
        {
          hint: "Keep --insecure until the rollout ends, or leave --auth-rollout out.",
        },
      );
    } else {
      throw new GantryError("INVALID_ARGUMENT", `${flag} ${address} would let anyone on the network in.`, {
        hint: "Turn authentication on with --cluster-key FILE and TLS with --tls-dir DIR, listen on 127.0.0.1, or accept the risk with --insecure.",
      });
    }
  }

  /** The check for an address that the node is told to dial, so that a mistake shows at the start. */
  checkPeer(address: string): void {
    checkTokenIsSafe(address, this.credentials());
  }

  close(): void {
    this.tls?.close();
    this.keys?.close();
  }
}
