import { randomBytes } from "node:crypto";

/** A body starts with its message's number. */
export const BODY_BYTES_MIN = 4;
/** Larger than the window of common compressors, so that a batch is as incompressible as a body. */
const POOL_BYTES = 1024 * 1024;

/** Numbered bodies. */
export interface Payloads {
  /** Valid until the next call. That is enough for `send`, which copies a body at once. */
  bodyOf(number: number): Buffer;
  /** The number of a body that `bodyOf` made, or -1 if any byte of it differs. */
  numberOf(body: Uint8Array): number;
}

/** Incompressible bodies that cost no allocation to make or to check. */
export class RandomPayloads implements Payloads {
  private readonly templates: Buffer[];

  constructor(bodyBytes: number) {
    const count = Math.ceil(POOL_BYTES / Math.max(bodyBytes, 64));
    const pool = randomBytes(count * bodyBytes);
    this.templates = Array.from({ length: count }, (_: unknown, index: number): Buffer => {
      return pool.subarray(index * bodyBytes, (index + 1) * bodyBytes);
    });
  }

  bodyOf(number: number): Buffer {
    const body = this.templates[number % this.templates.length] as Buffer;
    body.writeUInt32LE(number, 0);
    return body;
  }

  numberOf(body: Uint8Array): number {
    const number = ((body[0] ?? 0) | ((body[1] ?? 0) << 8) | ((body[2] ?? 0) << 16) | ((body[3] ?? 0) << 24)) >>> 0;
    return this.bodyOf(number).equals(body) ? number : -1;
  }
}
