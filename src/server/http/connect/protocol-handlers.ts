/**
 * connect-es's handlers for Connect's streams and gRPC-Web, set up to carry responses that are already encoded. The
 * methods that they are given take an empty request, and give an empty message that stands for any other. The
 * envelopes and trailers of JSON are those of the binary format, so the same handlers serve both.
 */
import { create, type DescMethod, type DescMethodUnary, type Message } from "@bufbuild/protobuf";
import { BinaryReader } from "@bufbuild/protobuf/wire";
import { EmptySchema } from "@bufbuild/protobuf/wkt";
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

/**
 * A message that encodes to exactly these bytes. The library writes an unknown field as its tag and then its data, with
 * no check. So one unknown field can carry any bytes that begin with a valid tag, as JSON's "{" does.
 */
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
        yield binary ? verbatim(encoded) : verbatim(Buffer.from(binaryToJson(method.output, encoded)));
      }
    } catch (caught) {
      throw connectErrorOf(GantryError.from(caught));
    }
  }
  const respondOnce = async (_: unknown, context: HandlerContext): Promise<unknown> =>
    (await respond(_, context).next()).value;
  const carrier = { ...method, input: EmptySchema, output: EmptySchema };
  const router = createConnectRouter({ grpc: false, maxTimeoutMs: TIMEOUT_MS_MAX });
  router.rpc(carrier as DescMethodUnary, (method.methodKind === "unary" ? respondOnce : respond) as never);
  return router.handlers[0]!;
}

export class ProtocolHandlers {
  private readonly json: Map<DescMethod, UniversalHandler> = new Map();
  private readonly binary: Map<DescMethod, UniversalHandler> = new Map();

  async handle(
    method: DescMethod,
    format: Format,
    request: IncomingMessage,
    responder: Responder,
  ): Promise<UniversalServerResponse> {
    const handlers = format.binary ? this.binary : this.json;
    if (!handlers.has(method)) handlers.set(method, createHandler(method, format.binary));
    const protocol = /^application\/grpc-web/i.test(request.headers["content-type"]!) ? "grpc-web" : "connect";
    const header = new Headers({ "content-type": `application/${protocol}+proto` });
    for (const name of PROTOCOL_HEADERS) if (request.headers[name]) header.set(name, String(request.headers[name]));
    const response = await handlers.get(method)!({
      httpVersion: request.httpVersion,
      method: "POST",
      url: `http://localhost${request.url}`,
      header,
      body: createAsyncIterable([Buffer.alloc(ENVELOPE_BYTES)]),
      // A stream learns from its response that the client has gone, and a unary call runs to its end.
      signal: new AbortController().signal,
      contextValues: createContextValues().set(RESPONDER, responder),
    });
    if (!format.binary) response.header?.set("content-type", `application/${protocol}+json`);
    return response;
  }
}
