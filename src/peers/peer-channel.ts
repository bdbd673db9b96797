import { GantryError } from "../model/errors.js";
import { type Channel, openChannel } from "../rpc/channel.js";
import { TRANSPORT_REQUEST_BYTES } from "../rpc/transport.js";

/** Between nodes, a response may be as large as a request. */
export function openPeerChannel(address: string): Channel {
  return openChannel(address, { responseBytesMax: TRANSPORT_REQUEST_BYTES });
}

export function linkClosed(reason: string): GantryError {
  return new GantryError("UNAVAILABLE", reason, { hint: "Try again shortly.", retryable: true, outcomeUnknown: true });
}
