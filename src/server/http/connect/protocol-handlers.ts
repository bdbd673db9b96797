/**
 * connect-es's handlers for Connect's streams and gRPC-Web, set up to carry responses that are already encoded. The
 * methods that they are given take an empty request, and give one of two well-known types that stand for any
 * message.
 */
import { create, type DescMethod, type DescMethodUnary, fromJson, type Message } from "@bufbuild/protobuf";
import { BinaryReader } from "@bufbuild/protobuf/wire";
import { EmptySchema, StructSchema } from "@bufbuild/protobuf/wkt";
import { createConnectRouter, createContextKey, createContextValues, type HandlerContext } from "@connectrpc/connect";
import { createAsyncIterable, type UniversalHandler, type UniversalServerResponse } from "@connectrpc/connect/protocol";
import type { IncomingMessage } from "node:http";
import { GantryError } from "../../../common/model/errors.js";
import { connectErrorOf } from "../http-errors.js";
import { binaryToJson } from "./json-codec.js";
import { ENVELOPE_BYTES, type Format } from "./request-reader.js";

/** Runs a call, and gives its encoded responses. */
export type Responder = (context: HandlerContext) => AsyncIterable<Buffer>;

const RESPONDER = createContextKey<Responder | undefined>(undefined);
/** Node's timers fire at once for any longer time. */
const TIMEOUT_MS_MAX = 2 ** 31 - 1;
/** No header about compression is among them: zlib would share its threads with the disk, so responses have none. */
const PROTOCOL_HEADERS = ["connect-timeout-ms", "grpc-timeout"];

/** An unknown field is written as its tag and then its data, unchecked, so one field can hold a whole message. */
function verbatim(encoded: Buffer): Message {
  const message = create(EmptySchema);
  if (encoded.length === 0) return message;
  const reader = new BinaryReader(encoded);
  const [no, wireType] = reader.tag();
  message.$unknown = [{ no, wireType, data: encoded.subarray(reader.pos) }];
  return message;
}

function createHandler(method: DescMethod, binary: boolean): UniversalHandler {
  async function* respond(_: unknown, context: HandlerContext): AsyncGenerator<Message> {
    try {
      for await (const encoded of context.values.get(RESPONDER)!(context)) {
        yield binary ? verbatim(encoded) : fromJson(StructSchema, binaryToJson(method.output, encoded));
      }
    } catch (caught) {
      throw connectErrorOf(GantryError.from(caught));
    }
  }
  const respondOnce = async (_: unknown, context: HandlerContext): Promise<unknown> =>
    (await respond(_, context).next()).value;
  const carrier = { ...method, input: EmptySchema, output: binary ? EmptySchema : StructSchema };
  const router = createConnectRouter({ grpc: false, maxTimeoutMs: TIMEOUT_MS_MAX });
  router.rpc(carrier as DescMethodUnary, (method.methodKind === "unary" ? respondOnce : respond) as never);
  return router.handlers[0]!;
}

function emptyRequest({ binary }: Format): Buffer {
  const message = Buffer.from(binary ? "" : "{}");
  return Buffer.concat([Buffer.alloc(ENVELOPE_BYTES - 1), Buffer.of(message.length), message]);
}

export class ProtocolHandlers {
  private readonly json: Map<DescMethod, UniversalHandler> = new Map();
  private readonly binary: Map<DescMethod, UniversalHandler> = new Map();

  handle(
    method: DescMethod,
    format: Format,
    request: IncomingMessage,
    responder: Responder,
  ): Promise<UniversalServerResponse> {
    const handlers = format.binary ? this.binary : this.json;
    if (!handlers.has(method)) handlers.set(method, createHandler(method, format.binary));
    const header = new Headers({ "content-type": request.headers["content-type"]! });
    for (const name of PROTOCOL_HEADERS) if (request.headers[name]) header.set(name, String(request.headers[name]));
    return handlers.get(method)!({
      httpVersion: request.httpVersion,
      method: "POST",
      url: `http://localhost${request.url}`,
      header,
      body: createAsyncIterable([emptyRequest(format)]),
      // A stream learns from its response that the client has gone, and a unary call runs to its end.
      signal: new AbortController().signal,
      contextValues: createContextValues().set(RESPONDER, responder),
    });
  }
}
