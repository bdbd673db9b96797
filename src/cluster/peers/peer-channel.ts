import { GantryError } from "../../common/model/errors.js";
import { type Channel, type ChannelOptions, openChannel } from "../../common/rpc/client/channel.js";
import { TRANSPORT_REQUEST_BYTES } from "../../common/rpc/transport.js";

/** The cluster key and the TLS material, as they are when a connection is dialled. */
export type PeerCredentials = () => Pick<ChannelOptions, "token" | "tls" | "allowPlaintext">;

export interface PeerPort {
  readonly address: string;
  readonly credentials: PeerCredentials;
}

/** Between nodes, a response may be as large as a request. */
export function openPeerChannel(address: string, credentials?: PeerCredentials): Channel {
  return openChannel(address, { ...credentials?.(), responseBytesMax: TRANSPORT_REQUEST_BYTES });
}

export function linkClosed(reason: string): GantryError {
  return new GantryError("UNAVAILABLE", reason, { hint: "Try again shortly.", retryable: true, outcomeUnknown: true });
}
