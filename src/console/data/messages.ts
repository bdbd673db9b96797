/** Reading and finding messages. Neither acknowledges anything. */
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Admin, type FindMessagesRequestSchema, type FoundMessage } from "../../../gen/gantry/v1/admin_pb.js";
import { Consumer } from "../../../gen/gantry/v1/consumer_pb.js";
import type { Position, ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { call, list, type Listed, stream } from "./api.js";
import { sum } from "./format.js";

const PAGE_MESSAGES = 50;
const READ_MESSAGES_MAX = 2000;
const READ_BYTES_MAX = 8 * 1024 * 1024;
const FOUND_MAX = 200;

/** Offset by queue. */
export type Offsets = Record<number, bigint>;

export interface MessagePage {
  /** Newest first. */
  readonly messages: readonly ReceivedMessage[];
  /** Where the page before this one ends, if there is one. */
  readonly older?: Offsets;
  /** A live tail has left messages out, to stay current. */
  readonly skipping?: boolean;
}

function newestFirst(a: ReceivedMessage, b: ReceivedMessage): number {
  return Number(b.storedAtMs - a.storedAtMs) || a.queue - b.queue || Number(b.offset - a.offset);
}

function at(queues: Offsets): { place: Position["place"] } {
  return { place: { case: "offsets", value: { $typeName: "gantry.v1.QueueOffsets", queues } } };
}

/** The newest messages before `ends`, and the offsets up to which they were read. */
export async function readPage(
  topic: string,
  ends: Offsets | undefined,
  signal: AbortSignal,
): Promise<MessagePage & { until: Offsets }> {
  const { queues } = (await call(Admin.method.describeTopic, { topic })).status!;
  const until: Offsets = Object.fromEntries(
    queues.map(({ queue, nextOffset }) => [queue, ends?.[queue] ?? nextOffset]),
  );
  for (const { queue, jumps } of queues) {
    for (const jump of jumps.toReversed()) {
      if (until[queue]! > jump.fromOffset && until[queue]! <= jump.toOffset) until[queue] = jump.fromOffset;
    }
  }
  const filled = queues.filter(({ queue, earliestOffset }) => until[queue]! > earliestOffset);
  if (filled.length === 0) return { messages: [], until };
  const messageBytes =
    sum(filled, (queue) => queue.bytes) /
    Math.max(
      1,
      sum(filled, (queue) => queue.messages),
    );
  const affordable = Math.min(READ_MESSAGES_MAX, READ_BYTES_MAX / messageBytes) / filled.length;
  const each = BigInt(Math.ceil(Math.min(PAGE_MESSAGES, affordable)));
  const from: Offsets = {};
  for (const { queue, earliestOffset } of filled) {
    from[queue] = until[queue]! - each > earliestOffset ? until[queue]! - each : earliestOffset;
  }
  let messages: ReceivedMessage[] = [];
  const request = { topic, queues: filled.map(({ queue }) => queue), start: at(from), until: at(until) };
  for await (const response of stream(Consumer.method.read, request, signal)) {
    messages = [...messages, ...response.messages].sort(newestFirst).slice(0, PAGE_MESSAGES);
  }
  const older = { ...until, ...(messages.length === 0 && from) };
  for (const { queue, offset } of messages) older[queue] = offset;
  const hasOlder = filled.some(({ queue, earliestOffset }) => older[queue]! > earliestOffset);
  return { messages, until, older: hasOlder ? older : undefined };
}

/** Shows the newest messages as they come. Resolves when they come faster than a page should read them. */
export async function tail(
  topic: string,
  signal: AbortSignal,
  show: (messages: readonly ReceivedMessage[]) => void,
): Promise<void> {
  const page = await readPage(topic, undefined, signal);
  let { messages } = page;
  show(messages);
  let second = { endMs: 0, messages: 0, bytes: 0 };
  for await (const response of stream(Consumer.method.read, { topic, start: at(page.until), follow: true }, signal)) {
    if (response.messages.length === 0) continue;
    messages = [...messages, ...response.messages].sort(newestFirst).slice(0, PAGE_MESSAGES);
    show(messages);
    if (performance.now() > second.endMs) second = { endMs: performance.now() + 1000, messages: 0, bytes: 0 };
    second.messages += response.messages.length;
    second.bytes += sum(response.messages, ({ body }) => body.length);
    if (second.messages > READ_MESSAGES_MAX || second.bytes > READ_BYTES_MAX) return;
  }
}

type By = MessageInitShape<typeof FindMessagesRequestSchema>["by"];

/** `damaged` says that damage on disk may hide some. */
export type Found = Listed<FoundMessage> & { readonly damaged?: boolean };

export async function find(topic: string, by: By, limit: number): Promise<Found> {
  let damaged = false;
  const listed = await list(
    limit,
    (page) => call(Admin.method.findMessages, { topic, by, ...page }),
    (page) => {
      damaged ||= page.damaged;
      return page.messages;
    },
  );
  return { ...listed, damaged };
}

/** Takes `text` as each thing that it could be: an id, QUEUE/OFFSET, a lookup key and an order key. */
export async function search(topic: string, text: string): Promise<Found> {
  const guesses: By[] = [];
  const place = /^(\d{1,5})\/(\d{1,15})$/.exec(text);
  if (place) guesses.push({ case: "at", value: { queue: Number(place[1]), offset: BigInt(place[2]!) } });
  if (/^([\da-f]{24}|[\da-f]{32,64})$/i.test(text)) guesses.push({ case: "id", value: text });
  const noMatch = (caught: unknown): Found => {
    if (["INVALID_ARGUMENT", "OFFSET_OUT_OF_RANGE"].includes(GantryError.from(caught).code))
      return { items: [], more: false };
    throw caught;
  };
  const parts = await Promise.all([
    ...guesses.map((by) => find(topic, by, 1).catch(noMatch)),
    find(topic, { case: "lookupKey", value: text }, FOUND_MAX),
    find(topic, { case: "orderKey", value: text }, FOUND_MAX),
  ]);
  const byId = new Map(parts.flatMap(({ items }) => items).map((found) => [found.message!.id, found]));
  return {
    items: [...byId.values()].sort((a, b) => newestFirst(a.message!, b.message!)),
    more: parts.some(({ more }) => more),
    damaged: parts.some(({ damaged }) => damaged),
  };
}
