/** A listing goes through the shards one after another. Its token is a shard's id, a colon, and that shard's token. */
import { type DescMessage, type MessageShape, toBinary } from "@bufbuild/protobuf";
import { GantryError, quote } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import type { Page, ShardApi } from "../../common/model/shard-api.js";
import { partlyDone, requireShard, type ShardLookup } from "./shard-lookup.js";

/** What the items of a response may take, leaving room for its other fields. */
export const PAGE_BYTES_MAX: number = LIMITS.responseBytes - 64 * 1024;
/** The tag and length in front of a repeated message. */
const ITEM_FRAMING_BYTES = 5;
const TOKEN_CHARACTERS_MAX = 2048;

export function itemBytes<Schema extends DescMessage>(schema: Schema, item: MessageShape<Schema>): number {
  return toBinary(schema, item).length + ITEM_FRAMING_BYTES;
}

export function invalidPageToken(token: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `page_token: ${quote(token)} is not from this listing.`, {
    hint: "Pass the last response's next_page_token with an otherwise unchanged request, or leave it out to start again.",
  });
}

function parseToken(token: string, shards: readonly number[]): { index: number; own: string } {
  if (token === "") return { index: 0, own: "" };
  const match = token.length <= TOKEN_CHARACTERS_MAX ? /^(\d{1,5}):(.*)$/s.exec(token) : null;
  const index = match ? shards.indexOf(Number(match[1])) : -1;
  if (index < 0) throw invalidPageToken(token);
  return { index, own: match![2]! };
}

/**
 * One page of a listing. Several shards share it while their items fit. `leavesOut` is asked before each shard, and
 * again if the shard fails, whether to go on without it.
 */
export async function mergePages<Schema extends DescMessage>(
  lookup: ShardLookup,
  shards: readonly number[],
  schema: Schema,
  page: Page,
  list: (shard: ShardApi, page: Page) => Promise<{ items: MessageShape<Schema>[]; nextPageToken: string }>,
  leavesOut: (shard: number, caught?: unknown) => boolean = () => false,
): Promise<{ items: MessageShape<Schema>[]; nextPageToken: string }> {
  const start = parseToken(page.token, shards);
  const items: MessageShape<Schema>[] = [];
  let bytes = 0;
  for (let index = start.index; index < shards.length; index++) {
    const id = shards[index]!;
    if (items.length >= page.size || bytes > PAGE_BYTES_MAX / 2) return { items, nextPageToken: `${id}:` };
    const token = index === start.index ? start.own : "";
    if (leavesOut(id)) continue;
    let part;
    try {
      part = await list(requireShard(lookup, id), { size: page.size - items.length, token });
    } catch (caught) {
      if (leavesOut(id, caught)) continue;
      throw caught;
    }
    if (shards.length > 1) for (const item of part.items) bytes += itemBytes(schema, item);
    if (items.length > 0 && bytes > PAGE_BYTES_MAX) return { items, nextPageToken: `${id}:` };
    items.push(...part.items);
    if (part.nextPageToken !== "") return { items, nextPageToken: `${id}:${part.nextPageToken}` };
  }
  return { items, nextPageToken: "" };
}

/** One step of paged work: goes from shard to shard until one has more to do. Returns the next token. */
export async function stepThrough(
  lookup: ShardLookup,
  shards: readonly number[],
  token: string,
  work: (shard: ShardApi, token: string) => Promise<string>,
): Promise<string> {
  const start = parseToken(token, shards);
  for (let index = start.index; index < shards.length; index++) {
    try {
      const next = await work(requireShard(lookup, shards[index]!), index === start.index ? start.own : "");
      if (next !== "") return `${shards[index]}:${next}`;
    } catch (caught) {
      throw index === start.index ? caught : partlyDone(caught);
    }
  }
  return "";
}
