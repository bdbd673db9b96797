// Durations, sizes, counts and addresses as people write them, in settings and in flags.
import { formatAddress, parseAddress } from "../../common/rpc/address.js";

/** `HOST:PORT`, without the spaces around it. */
export function checkedAddress(text: string): string {
  return formatAddress(parseAddress(text.trim()));
}
