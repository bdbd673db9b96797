import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import type { Message } from "../../../../gen/gantry/v1/message_pb.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { itemBytes, PAGE_BYTES_MAX } from "../../../cluster/routing/merge-pages.js";

/** The names from `first` on, out of a sorted list. */
export function* namesFrom(sorted: readonly string[], first: string): Generator<string> {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle]! < first) low = middle + 1;
    else high = middle;
  }
  for (let index = low; index < sorted.length; index++) yield sorted[index]!;
}

/** The leading items that fit a page. The token names the first one left out, so changes between pages skip nothing. */
export function fillPage<Schema extends DescMessage>(
  schema: Schema,
  all: Iterable<MessageShape<Schema>>,
  size: number,
  tokenOf: (item: MessageShape<Schema>) => string,
): { items: MessageShape<Schema>[]; nextPageToken: string } {
  const items: MessageShape<Schema>[] = [];
  let bytes = 0;
  for (const item of all) {
    bytes += itemBytes(schema, item);
    if (items.length === size || bytes > PAGE_BYTES_MAX) return { items, nextPageToken: tokenOf(item) };
    items.push(item);
  }
  return { items, nextPageToken: "" };
}

/** What a search looks at in a message. */
export function textsOf({
  tag,
  orderKey,
  lookupKeys,
  body,
}: Pick<Message, "tag" | "orderKey" | "lookupKeys" | "body">): string[] {
  return [tag, orderKey, ...lookupKeys, asBuffer(body).toString()];
}

/** Copies of the items with at most `bytesMax` bytes of each body. */
export function withBodiesCut<Item extends { message?: { body: Uint8Array } | undefined }>(
  items: Item[],
  bytesMax: number | undefined,
): Item[] {
  if (bytesMax === undefined) return items;
  return items.map((item: Item): Item => ({
    ...item,
    message: { ...item.message, body: item.message!.body.subarray(0, bytesMax) },
  }));
}
