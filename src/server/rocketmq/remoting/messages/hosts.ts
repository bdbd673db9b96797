/** Hosts, physical offsets and offset ids, as records hold them. */
import { isIP, SocketAddress } from "node:net";
import { formatAddress } from "../../../../common/rpc/address.js";
import type { Host } from "../peer.js";
import { Literal, OutputBuffer } from "../wire/output-buffer.js";

export const HOST_V4_BYTES = 8;
const HOST_V6_BYTES = 20;
const ANY_ADDRESS = "0.0.0.0";
const OFFSET_BITS = 48n;
const PHYSICAL_OFFSET_DIGITS = 16;
const NO_OFFSET = 2 ** 48 - 1;
const WORD = 2 ** 32;
const COMMA = 0x2c;

/** The two upper-case hex digits of each byte. */
const HEX_PAIRS: Uint16Array = Uint16Array.from({ length: 256 }, (_, byte) =>
  Buffer.from(byte.toString(16).padStart(2, "0").toUpperCase()).readUInt16BE(),
);

/** The four hex digits of the low 16 bits. */
function hexWordOf(value: number): number {
  return (HEX_PAIRS[(value >>> 8) & 255]! << 16) | HEX_PAIRS[value & 255]!;
}

function ipv6Groups(ip: string): number[] {
  // A URL spells every group in hex, also those of an embedded IPv4 address.
  const text = new URL(`http://[${new SocketAddress({ address: ip, family: "ipv6" }).address}]`).hostname.slice(1, -1);
  const [before = [], after = []] = text.split("::").map((half) => (half === "" ? [] : half.split(":")));
  const zeros = new Array<string>(8 - before.length - after.length).fill("0");
  return [...before, ...zeros, ...after].map((group) => parseInt(group, 16));
}

/** `fallback` stands in for an address that is a name, or is missing. */
export function hostOf(address: string, port: number, fallback: string = ANY_ADDRESS): Host {
  const ip = address.replace(/^::ffff:(?=\d+\.)|%.*/gi, "");
  const family = isIP(ip);
  if (family === 0) return hostOf(fallback, port);
  const bytes = Buffer.alloc(family === 6 ? HOST_V6_BYTES : HOST_V4_BYTES);
  if (family === 6) ipv6Groups(ip).forEach((group, index) => bytes.writeUInt16BE(group, 2 * index));
  else bytes.set(ip.split(".").map(Number));
  bytes.writeUInt16BE(port & 0xffff, bytes.length - 2);
  return { text: formatAddress({ host: ip, port }), bytes, hex: new Literal(bytes.toString("hex").toUpperCase()) };
}

/** Clients treat a physical offset as opaque, so it holds the real queue (16 bits) and offset (48). */
export function placeOfPhysicalOffset(physicalOffset: bigint): { queue: number; offset: number } {
  const bits = BigInt.asUintN(64, physicalOffset);
  return { queue: Number(bits >> OFFSET_BITS), offset: Number(BigInt.asUintN(Number(OFFSET_BITS), bits)) };
}

/**
 * An offset id for each place, with commas between: the store host and the physical offset, in upper-case hex. An
 * offset of -1, for none, gives an id that finds nothing.
 */
export function writeOffsetIds(
  out: OutputBuffer,
  { hex }: Host,
  places: readonly { queue: number; offset: number }[],
): void {
  out.makeRoom(places.length * (hex.length + PHYSICAL_OFFSET_DIGITS + 1));
  for (const place of places) {
    const offset = place.offset < 0 ? NO_OFFSET : place.offset;
    out.literal(hex);
    out.int32(hexWordOf(place.queue));
    out.int32(hexWordOf(Math.floor(offset / WORD)));
    out.int32(hexWordOf(offset >>> 16));
    out.int32(hexWordOf(offset));
    out.byte(COMMA);
  }
  out.at--;
}

export function offsetIdOf(storeHost: Host, queue: number, offset: number): string {
  const out = new OutputBuffer();
  writeOffsetIds(out, storeHost, [{ queue, offset }]);
  return out.take().toString("latin1");
}
