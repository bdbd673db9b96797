/**
 * A node's certificate, key and authority, for all of its listeners and outgoing connections. They are reloaded when
 * the files change.
 */
import { createPrivateKey, type KeyObject, X509Certificate } from "node:crypto";
import type { Socket } from "node:net";
import { createSecureContext, createServer, type PeerCertificate, type SecureContext, TLSSocket } from "node:tls";
import type { Logger } from "../../../util/logger.js";
import { eitherForm } from "./either-form.js";
import { badFile, type NamedFile, WatchedFiles } from "./watched-files.js";

const HANDSHAKE_TIMEOUT_MS = 10_000;

export interface TlsPaths {
  readonly cert: string;
  readonly key: string;
  /** Signs the certificates of clients and of other nodes. Without it, no client is asked for one. */
  readonly ca?: string | undefined;
  /** Whether a client without a valid certificate is rejected in the handshake. */
  readonly requireClientCert: boolean;
}

interface Material {
  readonly pem: { cert: string; key: string; ca: string | undefined };
  readonly context: SecureContext;
}

/** OpenSSL would quietly stop at a certificate that is only half written. */
export function parseCertificates(file: NamedFile, text: string): X509Certificate[] {
  const blocks = text.split(/(?=-----BEGIN CERTIFICATE-----)/).filter((part) => part.startsWith("-----BEGIN CERT"));
  try {
    if (blocks.length > 0) return blocks.map((block: string): X509Certificate => new X509Certificate(block));
  } catch {
    // A block that does not parse gets the same error as a missing one.
  }
  throw badFile(file, "is not a whole certificate in PEM form", "It should start with -----BEGIN CERTIFICATE-----.");
}

function parseKey(file: NamedFile, text: string): KeyObject {
  try {
    return createPrivateKey({ key: text, passphrase: "" });
  } catch {
    throw badFile(file, "is not a private key in PEM form", "Give one that has no passphrase.");
  }
}

function parseMaterial([certFile, keyFile, caFile]: NamedFile[], [cert = "", key = "", ca]: string[]): Material {
  const [own] = parseCertificates(certFile!, cert);
  if (!own!.checkPrivateKey(parseKey(keyFile!, key))) {
    throw badFile(keyFile!, "is not the key of the certificate", "Give a pair, with the node's own certificate first.");
  }
  if (caFile) parseCertificates(caFile, ca!);
  const pem = { cert, key, ca };
  try {
    return { pem, context: createSecureContext(pem) };
  } catch (caught) {
    throw badFile(certFile!, `cannot be used (${(caught as Error).message})`, "Issue another.");
  }
}

export class ServerTls {
  private onPlaintext: ((socket: Socket) => void) | undefined;

  private constructor(
    private readonly paths: TlsPaths,
    private readonly files: WatchedFiles<Material>,
  ) {}

  static async open(paths: TlsPaths, logger: Logger): Promise<ServerTls> {
    const files = [
      { flag: "--tls-cert", path: paths.cert },
      { flag: "--tls-key", path: paths.key },
      ...(paths.ca === undefined ? [] : [{ flag: "--tls-ca", path: paths.ca }]),
    ];
    return new ServerTls(paths, await WatchedFiles.open(files, (texts) => parseMaterial(files, texts), logger));
  }

  /** For a connection that is dialled now. */
  get context(): SecureContext {
    return this.files.value.context;
  }

  /** Makes the ports that are opened from now on take plaintext too. `noticed` is told of each such connection. */
  admitPlaintext(noticed: (socket: Socket) => void): void {
    this.onPlaintext = noticed;
  }

  /**
   * Wraps a handler of connections so that the TLS handshake comes first. `protocols` are ALPN's names, such as "h2".
   * `refusePlaintext` gets the connections that do not start one, which otherwise just fail.
   */
  terminate(
    protocols: readonly string[],
    handler: (socket: Socket) => void,
    refusePlaintext?: (socket: Socket) => void,
  ): (socket: Socket) => void {
    const server = createServer({
      ...this.files.value.pem,
      ALPNProtocols: [...protocols],
      requestCert: this.paths.ca !== undefined,
      rejectUnauthorized: this.paths.requireClientCert,
      handshakeTimeout: HANDSHAKE_TIMEOUT_MS,
    });
    server.on("secureConnection", (socket: TLSSocket): void => {
      socket.disableRenegotiation();
      handler(socket.on("error", (): void => void socket.destroy()));
    });
    server.on("tlsClientError", (_: Error, socket: TLSSocket): void => void socket.destroy());
    this.files.onChange((): void => server.setSecureContext(this.files.value.pem));
    const secure = (socket: Socket): void => void server.emit("connection", socket);
    const { onPlaintext } = this;
    if (!onPlaintext) return refusePlaintext ? eitherForm(secure, refusePlaintext) : secure;
    return eitherForm(secure, (socket: Socket): void => {
      onPlaintext(socket);
      handler(socket);
    });
  }

  close(): void {
    this.files.close();
  }
}

/** The certificate of the client on a connection, if it has shown one that the authority signed. */
export function verifiedCertificate(socket: Socket): PeerCertificate | undefined {
  if (!(socket instanceof TLSSocket) || !socket.authorized) return undefined;
  const certificate = socket.getPeerCertificate();
  return certificate.raw ? certificate : undefined;
}
