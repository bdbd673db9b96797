import { isIP } from "node:net";
import { checkServerIdentity, type PeerCertificate, type SecureContext } from "node:tls";
import { type ChannelCredentials, type ChannelOptions, credentials } from "@grpc/grpc-js";

export interface ClientTls {
  readonly context: SecureContext;
  /** The name that the server's certificate must have. Default: the host that is dialled. */
  readonly serverName?: string | undefined;
}

/** How grpc-js is to secure a connection to `host`. */
export function transportSecurity(host: string, tls: ClientTls | undefined): [ChannelCredentials, ChannelOptions] {
  if (!tls) return [credentials.createInsecure(), {}];
  const name = tls.serverName ?? host;
  const verify = (_: string, certificate: PeerCertificate): Error | undefined => checkServerIdentity(name, certificate);
  return [
    credentials.createFromSecureContext(tls.context, { checkServerIdentity: verify }),
    // grpc-js always sends a server name, and TLS forbids an IP address there. `verify` still checks the address.
    { "grpc.ssl_target_name_override": isIP(name) ? "gantry.invalid" : name },
  ];
}
