/** Reading and finding messages. Neither acknowledges anything. */
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Admin, type FindMessagesRequestSchema, type FoundMessage } from "../../../gen/gantry/v1/admin_pb.js";
import { Consumer } from "../../../gen/gantry/v1/consumer_pb.js";
import type { Position, ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { GantryError } from "../../common/model/errors.js";
import type { QueueStatus } from "../../../gen/gantry/v1/topic_pb.js";
import type { PageRequest } from "./use-pages.js";
import { call, stream } from "./api.js";
import { sum } from "./format.js";
import { PREVIEW_BYTES } from "./body.js";

export const PAGE_MESSAGES = 50;
const READ_MESSAGES_MAX = 2000;
const READ_BYTES_MAX = 8 * 1024 * 1024;

/** Offset by queue. */
export type Offsets = Record<number, bigint>;

export interface MessagePage {
  /** Newest first. */
  readonly messages: readonly ReceivedMessage[];
  /** Where the page before this one ends, if there is one. */
  readonly older?: Offsets;
  /** The offsets up to which it was read. */
  readonly until: Offsets;
  /** A live tail has left messages out, to stay current. */
  readonly skipping?: boolean;
}

function newestFirst(a: ReceivedMessage, b: ReceivedMessage): number {
  return Number(b.storedAtMs - a.storedAtMs) || a.queue - b.queue || Number(b.offset - a.offset);
}

function at(queues: Offsets): { place: Position["place"] } {
  return { place: { case: "offsets", value: { $typeName: "gantry.v1.QueueOffsets", queues } } };
}

/** `offset`, or the start of the jump that ends there. */
function beforeJumps({ jumps }: QueueStatus, offset: bigint): bigint {
  return jumps.reduceRight(
    (end, jump) => (end > jump.fromOffset && end <= jump.toOffset ? jump.fromOffset : end),
    offset,
  );
}

/** The offset `count` before `end`, or where the run of offsets that ends there begins. */
function startBefore({ earliestOffset, jumps }: QueueStatus, end: bigint, count: number): bigint {
  const limits = [earliestOffset, ...jumps.map((jump) => jump.toOffset).filter((offset) => offset < end)];
  return limits.reduce((start, limit) => (limit > start ? limit : start), end - BigInt(count));
}

function min(a: bigint, b: bigint): bigint {
  return a < b ? a : b;
}

/** How many messages one round may read from each of `open` queues. */
function readableEach(queues: readonly QueueStatus[], open: number): number {
  const messageBytes =
    sum(queues, (queue) => queue.bytes) /
    Math.max(
      1,
      sum(queues, (queue) => queue.messages),
    );
  const affordable = Math.min(READ_MESSAGES_MAX, READ_BYTES_MAX / messageBytes);
  return Math.ceil(Math.min(PAGE_MESSAGES + 1, affordable / open));
}

/** As the URL holds them: in the order of the queues, with dots between. */
export function offsetsText(offsets: Offsets): string {
  return Object.values(offsets).join(".");
}

export function offsetsIn(text: string = ""): Offsets | undefined {
  return /^\d{1,16}(\.\d{1,16})*$/.test(text) ? Object.fromEntries(text.split(".").map(BigInt).entries()) : undefined;
}

export async function offsetsAt(topic: string, timeMs: bigint): Promise<Offsets> {
  return (await call(Admin.method.findOffsets, { topic, at: { place: { case: "timeMs", value: timeMs } } })).offsets;
}

/** Where the page after the one that ends at `ends` ends. Undefined if that is the newest page. */
export async function newerEnds(topic: string, ends: Offsets): Promise<Offsets | undefined> {
  const { queues } = (await call(Admin.method.describeTopic, { topic })).status!;
  const newer: Offsets = {};
  for (const { queue, earliestOffset, nextOffset, jumps } of queues) {
    const end = min(ends[queue] ?? nextOffset, nextOffset);
    newer[queue] = jumps.reduce(
      (start, jump) => (start >= jump.fromOffset && start < jump.toOffset ? jump.toOffset : start),
      end < earliestOffset ? earliestOffset : end,
    );
  }
  const open = queues.filter(({ queue, nextOffset }) => newer[queue]! < nextOffset);
  if (open.length === 0) return undefined;
  const each = BigInt(readableEach(queues, open.length));
  const from: Offsets = Object.fromEntries(open.map(({ queue }) => [queue, newer[queue]!]));
  const until: Offsets = Object.fromEntries(
    open.map(({ queue, nextOffset }) => [queue, min(from[queue]! + each, nextOffset)]),
  );
  const request = { topic, queues: open.map(({ queue }) => queue), start: at(from), until: at(until) };
  let oldest: ReceivedMessage[] = [];
  for await (const { messages } of stream(Consumer.method.read, request, new AbortController().signal))
    oldest = [...oldest, ...messages].sort(newestFirst).slice(-PAGE_MESSAGES);
  for (const { queue, offset } of oldest.reverse()) {
    newer[queue] = offset + 1n;
    // This queue's unread messages may be older than the rest, so going on could leave a hole.
    if (offset + 1n === until[queue] && offset + 1n < queues[queue]!.nextOffset) break;
  }
  return open.every(({ queue, nextOffset }) => newer[queue] === nextOffset) ? undefined : newer;
}

/**
 * The newest messages before `ends`. Each round reads a few more from the end of every queue, and a queue drops out
 * once one of its messages is too old for the page, since those before it are older still.
 */
export async function readPage(topic: string, ends: Offsets | undefined, signal: AbortSignal): Promise<MessagePage> {
  const { queues } = (await call(Admin.method.describeTopic, { topic })).status!;
  const until: Offsets = Object.fromEntries(
    queues.map((one) => [one.queue, min(ends?.[one.queue] ?? one.nextOffset, one.nextOffset)]),
  );
  const unread: Offsets = Object.fromEntries(queues.map((one) => [one.queue, beforeJumps(one, until[one.queue]!)]));
  let messages: ReceivedMessage[] = [];
  let open = queues.filter(({ queue, earliestOffset }) => unread[queue]! > earliestOffset);
  // A round takes at least one message from each open queue, so this many fill a page.
  for (let round = 0; round < PAGE_MESSAGES && open.length > 0; round++) {
    const each = readableEach(queues, open.length);
    const from: Offsets = Object.fromEntries(
      open.map((one) => [one.queue, startBefore(one, unread[one.queue]!, each)]),
    );
    const request = { topic, queues: open.map(({ queue }) => queue), start: at(from), until: at(unread) };
    const done = new Set<number>();
    for await (const response of stream(Consumer.method.read, request, signal)) {
      messages = [...messages, ...response.messages].sort(newestFirst);
      for (const { queue } of messages.splice(PAGE_MESSAGES)) done.add(queue);
    }
    for (const one of open) unread[one.queue] = beforeJumps(one, from[one.queue]!);
    open = open.filter(({ queue, earliestOffset }) => !done.has(queue) && unread[queue]! > earliestOffset);
  }
  const older = messages.length === 0 ? unread : { ...until };
  for (const { queue, offset } of messages) older[queue] = offset;
  const hasOlder = queues.some((one) => beforeJumps(one, older[one.queue]!) > one.earliestOffset);
  return { messages, until, older: hasOlder ? older : undefined };
}

/** Shows the newest messages as they come. Resolves when they come faster than a page should read them. */
export async function tail(topic: string, signal: AbortSignal, show: (page: MessagePage) => void): Promise<void> {
  const page = await readPage(topic, undefined, signal);
  let { messages, until } = page;
  show({ messages, until });
  let second = { endMs: 0, messages: 0, bytes: 0 };
  for await (const response of stream(Consumer.method.read, { topic, start: at(page.until), follow: true }, signal)) {
    if (response.messages.length === 0) continue;
    messages = [...messages, ...response.messages].sort(newestFirst).slice(0, PAGE_MESSAGES);
    until = { ...until };
    for (const { queue, offset } of response.messages) until[queue] = offset + 1n;
    show({ messages, until });
    if (performance.now() > second.endMs) second = { endMs: performance.now() + 1000, messages: 0, bytes: 0 };
    second.messages += response.messages.length;
    second.bytes += sum(response.messages, ({ body }) => body.length);
    if (second.messages > READ_MESSAGES_MAX || second.bytes > READ_BYTES_MAX) return;
  }
}

type By = MessageInitShape<typeof FindMessagesRequestSchema>["by"];

export interface Found {
  readonly messages: readonly FoundMessage[];
  readonly nextPageToken: string;
  /** Damage on disk may hide some. */
  readonly damaged: boolean;
}

/** The things that `text` could be: QUEUE/OFFSET, an id, a lookup key and an order key. */
function meaningsOf(text: string): By[] {
  const meanings: By[] = [];
  const place = /^(\d{1,5})\/(\d{1,15})$/.exec(text);
  if (place) meanings.push({ case: "at", value: { queue: Number(place[1]), offset: BigInt(place[2]!) } });
  if (/^([\da-f]{24}|[\da-f]{32,64})$/i.test(text)) meanings.push({ case: "id", value: text });
  return [...meanings, { case: "lookupKey", value: text }, { case: "orderKey", value: text }];
}

/** One page of a search, which takes each meaning of `text` in turn. Its token is a meaning's number and the server's token. */
export async function search(topic: string, text: string, { pageToken, pageSize }: PageRequest): Promise<Found> {
  const meanings = meaningsOf(text);
  const index = Number(pageToken.slice(0, 1));
  const by = meanings[index]!;
  const isGuess = by.case === "at" || by.case === "id";
  const found = await call(Admin.method.findMessages, {
    topic,
    by,
    pageSize,
    pageToken: pageToken.slice(1),
    bodyBytesMax: PREVIEW_BYTES,
  }).catch((caught: unknown): Found => {
    if (!isGuess || !["INVALID_ARGUMENT", "OFFSET_OUT_OF_RANGE"].includes(GantryError.from(caught).code)) throw caught;
    return { messages: [], nextPageToken: "", damaged: false };
  });
  // A message with the text as both kinds of key is listed under its order key.
  const messages = found.messages.filter(({ message }) => by.case !== "lookupKey" || message!.orderKey !== text);
  const nextMeaning = index + 1 < meanings.length ? `${index + 1}` : "";
  return {
    messages,
    damaged: found.damaged,
    nextPageToken: found.nextPageToken ? `${index}${found.nextPageToken}` : nextMeaning,
  };
}
