// The one rule for secrets: without TLS they stay on this machine, unless the user has allowed more.
import { GantryError } from "../model/errors.js";
import { isLoopback, parseAddress } from "./address.js";

export interface Transport {
  readonly tls?: object | undefined;
  readonly allowPlaintext?: boolean | undefined;
}

export function mayCarrySecrets(address: string, { tls, allowPlaintext = false }: Transport): boolean {
  return tls !== undefined || allowPlaintext || isLoopback(parseAddress(address).host);
}

/** Call it before dialling or binding `address`. `secret` starts a sentence, and `remedy` says how to turn TLS on. */
export function checkCarriesSecrets(address: string, transport: Transport, secret: string, remedy: string): void {
  if (mayCarrySecrets(address, transport)) return;
  throw new GantryError("INVALID_ARGUMENT", `${secret} would travel to ${address} without TLS.`, {
    hint: `${remedy} If the network itself is encrypted, allow this with --allow-plaintext (in code, allowPlaintext: true).`,
  });
}
