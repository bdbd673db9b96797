// Messages as a shop sends them: JSON of mixed sizes, with a tag, an order key, a lookup key and properties.
import type { OutgoingMessage } from "../../../client/index.js";
import type { Payloads } from "./payloads.js";

const TAGS = ["placed", "paid", "shipped", "refunded"];
const REGIONS = ["eu-west", "us-east", "ap-south"];
/** How many line items the orders have, in turn. That makes bodies of 190 B to 9 KiB, and about 1 KiB on average. */
const ITEM_COUNTS = [1, 2, 1, 4, 3, 8, 1, 2, 14, 5, 2, 30, 1, 6, 3, 10, 120];
/** A prime, so that every topic and key meets every size. */
const BODY_COUNT = 1021;
/** Each body starts with this, and then has its message's number in hex digits. */
const START = '{"id":"';
const DIGITS = 8;

/** The same on every run, with the number 0 in each. */
export function jsonBodies(): string[] {
  return Array.from({ length: BODY_COUNT }, (_: unknown, order: number): string => {
    const items = Array.from({ length: ITEM_COUNTS[order % ITEM_COUNTS.length] ?? 1 }, (_: unknown, line: number) => {
      const product = (order * 7919 + line * 104_729) % 1_000_000;
      return { sku: `SKU-${product}`, name: `Product ${product}`, quantity: 1 + (line % 3), cents: product % 20_000 };
    });
    const placedAt = new Date(Date.UTC(2026, 0, 1, 0, order)).toISOString();
    return JSON.stringify({ id: "0".repeat(DIGITS), email: `customer${order}@example.com`, placedAt, items });
  });
}

export class JsonPayloads implements Payloads {
  private readonly templates: Buffer[] = jsonBodies().map((body: string): Buffer => Buffer.from(body));

  bodyOf(number: number): Buffer {
    const body = this.templates[number % BODY_COUNT] as Buffer;
    body.write(number.toString(16).padStart(DIGITS, "0"), START.length, "latin1");
    return body;
  }

  numberOf(body: Uint8Array): number {
    const number = parseInt(String.fromCharCode(...body.subarray(START.length, START.length + DIGITS)), 16);
    return number >= 0 && this.bodyOf(number).equals(body) ? number : -1;
  }
}

export function realisticMessage(body: Buffer, orderKey: string | undefined, number: number): OutgoingMessage {
  return {
    body,
    orderKey,
    tag: TAGS[number % TAGS.length],
    lookupKeys: [`order-${number}`],
    properties: { region: REGIONS[number % REGIONS.length] as string, schema: "order.v2" },
  };
}
