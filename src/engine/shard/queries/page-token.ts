import { GantryError, quote } from "../../../common/model/errors.js";
import { RANK_MAX } from "../../log/log-store.js";

const PAGE_BYTES_MAX = 3 * 1024 * 1024;

/** A shard's page token or cursor is a few whole numbers with dots between them. */
export function formatToken(...numbers: number[]): string {
  return numbers.join(".");
}

/** An empty token is all zeros. */
export function parseToken(token: string, count: number): number[] {
  if (token === "") return new Array<number>(count).fill(0);
  const parts = token.split(".", count + 1);
  if (parts.length === count && parts.every((part) => /^\d{1,15}$/.test(part) && Number(part) <= RANK_MAX)) {
    return parts.map(Number);
  }
  throw new GantryError("INVALID_ARGUMENT", `${quote(token)} is not a token that this call gave out.`, {
    hint: "Pass the last response's token unchanged, or none to start again.",
  });
}

/** Keeps a page within one response. Its first item always fits. */
export class PageBudget {
  private items: number = 0;
  private bytes: number = 0;

  constructor(private readonly size: number) {}

  take(bytes: number): boolean {
    if (this.items >= this.size || (this.items > 0 && this.bytes + bytes > PAGE_BYTES_MAX)) return false;
    this.items++;
    this.bytes += bytes;
    return true;
  }
}
