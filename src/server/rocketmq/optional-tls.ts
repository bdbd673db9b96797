import type { Socket } from "node:net";
import { createServer, type TLSSocket } from "node:tls";
import { CERTIFICATE_DAYS, createAuthority, issueCertificate } from "../../common/rpc/certificates.js";
import { eitherForm } from "../../common/rpc/server/tls/either-form.js";
import type { ServerTls } from "../../common/rpc/server/tls/server-tls.js";

const HANDSHAKE_TIMEOUT_MS = 10_000;

type Handler = (socket: Socket) => void;

/**
 * For a server without a certificate. The Node and Python clients speak plaintext by default, and the Java and Go
 * clients TLS that checks no certificate, so the first byte decides.
 */
export const OPTIONAL_TLS: Pick<ServerTls, "terminate"> = {
  terminate(protocols: readonly string[], handler: Handler): Handler {
    const tls = createServer({
      // The certificate's authority is thrown away, so no client can verify the certificate.
      ...issueCertificate(createAuthority().key, "Gantry", ["localhost"], CERTIFICATE_DAYS),
      ALPNProtocols: [...protocols],
      handshakeTimeout: HANDSHAKE_TIMEOUT_MS,
    });
    tls.on("secureConnection", (socket: TLSSocket): void => {
      socket.disableRenegotiation();
      handler(socket.on("error", (): void => void socket.destroy()));
    });
    tls.on("tlsClientError", (_: Error, socket: TLSSocket): void => void socket.destroy());
    return eitherForm((socket: Socket): void => void tls.emit("connection", socket), handler);
  },
};
