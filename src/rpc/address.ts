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
  throw new GantryError("INVALID_ARGUMENT", `${quote(text)} is not an address.`, {
    hint: "Write it as HOST:PORT, such as 127.0.0.1:7440 or [::1]:7440.",
  });
}

export function formatAddress({ host, port }: Address): string {
  return host.includes(":") ? `[${host}]:${port}` : `${host}:${port}`;
}
