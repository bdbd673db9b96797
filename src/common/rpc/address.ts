import { BlockList, isIP } from "node:net";
import { GantryError, quote } from "../model/errors.js";

export interface Address {
  /** An IPv6 host has no brackets here. */
  readonly host: string;
  readonly port: number;
}

/** Reads HOST:PORT, with an IPv6 host in brackets. */
export function parseAddress(text: string): Address {
  const match = /^(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|([\w.-]{1,253})):(\d{1,5})$/.exec(text);
  if (match && Number(match[3]) <= 0xffff) return { host: (match[1] ?? match[2])!, port: Number(match[3]) };
  const portAlone = /^:?(\d{1,5})$/.exec(text)?.[1];
  if (portAlone) {
    throw new GantryError("INVALID_ARGUMENT", `${quote(text)} is not an address: it has no host.`, {
      hint: `Write HOST:PORT: 127.0.0.1:${portAlone} for this machine only, or 0.0.0.0:${portAlone} to listen on every interface.`,
    });
  }
  throw new GantryError("INVALID_ARGUMENT", `${quote(text)} is not an address.`, {
    hint: "Write it as HOST:PORT, such as 127.0.0.1:7440 or [::1]:7440.",
  });
}

export function formatAddress({ host, port }: Address): string {
  return host.includes(":") ? `[${host}]:${port}` : `${host}:${port}`;
}

/** HOST:PORT as a user wrote it, without the spaces around it. Throws if it is not an address. */
export function checkedAddress(text: string): string {
  return formatAddress(parseAddress(text.trim()));
}

/** Whether a server that binds `host` listens on every interface. Nobody else can dial such a host. */
export function isWildcard(host: string): boolean {
  return isIP(host) !== 0 && /^[0.:]+$/.test(host);
}

/** The address at which this machine reaches its own listener. */
export function localAddressOf(listening: string): string {
  const { host, port } = parseAddress(listening);
  return isWildcard(host) ? formatAddress({ host: isIP(host) === 6 ? "::1" : "127.0.0.1", port }) : listening;
}

const LOOPBACK = new BlockList();
LOOPBACK.addSubnet("127.0.0.0", 8, "ipv4");
LOOPBACK.addAddress("::1", "ipv6");

/** Whether traffic to or from `host` stays on this machine. Any name but "localhost" may resolve to another. */
export function isLoopback(host: string): boolean {
  if (isIP(host) === 0) return host.toLowerCase() === "localhost";
  return LOOPBACK.check(host, isIP(host) === 6 ? "ipv6" : "ipv4");
}
