/** The gRPC methods, called in JSON on the server that gave this page. */
import {
  create,
  type DescMessage,
  type DescMethod,
  fromJson,
  type JsonObject,
  type MessageInitShape,
  type MessageShape,
  toJsonString,
} from "@bufbuild/protobuf";
import { ErrorSchema } from "../../../gen/gantry/v1/error_pb.js";
import { errorFromProto } from "../../common/model/encoding/error-proto.js";
import { GantryError } from "../../common/model/errors.js";
import { session } from "./session.js";

type Method<Input, Output> = Pick<DescMethod, "name" | "parent"> & { input: Input; output: Output };

const CALL_MS_MAX = 15_000;
/** Three missed heartbeats. */
const SILENCE_MS_MAX = 15_000;

function unreachable(): never {
  throw new GantryError("UNAVAILABLE", "The server does not answer.", {
    hint: "Check that it is running, or open the console of another node.",
    retryable: true,
    outcomeUnknown: true,
  });
}

function parse<Output extends DescMessage>(schema: Output, line: string): MessageShape<Output> {
  const json = JSON.parse(line) as JsonObject;
  if (!json.error) return fromJson(schema, json, { ignoreUnknownFields: true });
  const error = errorFromProto(fromJson(ErrorSchema, json.error, { ignoreUnknownFields: true }));
  if (error.code === "UNAUTHENTICATED") session.refused();
  throw error;
}

async function post<Input extends DescMessage>(
  method: Method<Input, DescMessage>,
  request: MessageInitShape<Input>,
  signal: AbortSignal,
): Promise<Response> {
  const { token } = session;
  const response = await fetch(`api/${method.parent.typeName}/${method.name}`, {
    method: "POST",
    headers: { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) },
    body: toJsonString(method.input, create(method.input, request)),
    signal,
  }).catch(unreachable);
  // Anything else is from a proxy, or from a server that is starting.
  return response.headers.get("content-type")?.endsWith("json") ? response : unreachable();
}

export async function call<Input extends DescMessage, Output extends DescMessage>(
  method: Method<Input, Output>,
  request: MessageInitShape<Input>,
): Promise<MessageShape<Output>> {
  const response = await post(method, request, AbortSignal.timeout(CALL_MS_MAX));
  return parse(method.output, await response.text().catch(unreachable));
}

export async function* stream<Input extends DescMessage, Output extends DescMessage>(
  method: Method<Input, Output>,
  request: MessageInitShape<Input>,
  signal: AbortSignal,
): AsyncGenerator<MessageShape<Output>> {
  const ended = new AbortController();
  const watch = (): number => setTimeout(() => ended.abort(), SILENCE_MS_MAX);
  let silence = watch();
  try {
    const { body } = await post(method, request, AbortSignal.any([signal, ended.signal]));
    const reader = body!.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ;) {
      const { done, value } = await reader.read().catch(unreachable);
      if (done) return;
      clearTimeout(silence);
      silence = watch();
      const lines = value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop()!;
      for (const line of lines) yield parse(method.output, line);
    }
  } finally {
    clearTimeout(silence);
    ended.abort();
  }
}

export interface Listed<Item> {
  readonly items: Item[];
  /** There are more than these. */
  readonly more: boolean;
}

const PAGES_MAX = 50;

/** The first items of a listing. A page may be short or empty before the last. */
export async function list<Page extends { nextPageToken: string }, Item>(
  limit: number,
  fetchPage: (page: { pageToken: string; pageSize: number }) => Promise<Page>,
  itemsOf: (page: Page) => Item[],
): Promise<Listed<Item>> {
  const items: Item[] = [];
  let pageToken = "";
  for (let pages = 0; pages < PAGES_MAX && items.length < limit; pages++) {
    const page = await fetchPage({ pageToken, pageSize: Math.min(1000, limit - items.length) });
    items.push(...itemsOf(page));
    pageToken = page.nextPageToken;
    if (pageToken === "") break;
  }
  return { items, more: pageToken !== "" };
}
