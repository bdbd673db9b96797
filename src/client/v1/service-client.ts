/** A typed client for one gRPC service. Each call is one try at one address: routing and retries are the SDK's. */
import type { DescMessage, DescMethod, DescService, Message, MessageInitShape } from "@bufbuild/protobuf";
import { checkFields, flag, invalid, isRecord, type Rules, text, waitMs, wrongType } from "../../common/model/check.js";
import { GantryError } from "../../common/model/errors.js";
import { type Channel, type ClientStream, openChannel } from "../../common/rpc/client/channel.js";
import { decode, encode } from "../../common/rpc/codec.js";
import { clientTls } from "../connection/tls.js";
import { CALL_RULES, SECURITY_RULES } from "../options.js";
import { Responses } from "./responses.js";
import type { GeneratedService, ServiceCallOptions, ServiceClient, ServiceClientOptions } from "./types.js";

const CLIENT_RULES: Rules<ServiceClientOptions> = { ...SECURITY_RULES, timeoutMs: waitMs };
const SERVICE_CALL_RULES: Rules<ServiceCallOptions> = { ...CALL_RULES, waitForReady: flag };

function encodeRequest({ input }: DescMethod, request: unknown): Buffer {
  if (!isRecord(request)) throw wrongType("A request", "an object", request, "Write {} for one with no fields.");
  try {
    return encode(input, request as MessageInitShape<DescMessage>);
  } catch (caught) {
    throw invalid(`The request is no ${input.typeName}: ${(caught as Error).message}.`, "Check its fields' types.");
  }
}

function isIterable(value: unknown): value is AsyncIterable<unknown> | Iterable<unknown> {
  return typeof value === "object" && value !== null && (Symbol.asyncIterator in value || Symbol.iterator in value);
}

/** Takes the next request only once the connection has taken the last. */
async function writeAll(
  method: DescMethod,
  requests: unknown,
  stream: ClientStream,
  responses: Responses,
): Promise<void> {
  for await (const request of requests as AsyncIterable<unknown>) {
    if (responses.isOver) return;
    await responses.unlessOver((written: () => void): void => stream.write(encodeRequest(method, request), written));
    if (responses.isOver) return;
  }
  stream.end();
}

/** The call starts with the first `next`, and is cancelled when the loop over it is left. */
async function* callStream(
  channel: Channel,
  method: DescMethod,
  input: unknown,
  options: ServiceCallOptions,
): AsyncGenerator<Message, void> {
  checkFields("the call's options", options, SERVICE_CALL_RULES);
  const limits = { signal: options.signal, waitForReady: options.waitForReady, lifetimeMs: options.timeoutMs };
  const takesOne = method.methodKind === "server_streaming";
  if (!takesOne && !isIterable(input)) throw wrongType("The requests", "an array or an async iterable", input);
  const responses = new Responses();
  const stream = takesOne
    ? channel.serverStreamRaw(method, encodeRequest(method, input), responses, limits)
    : channel.duplexRaw(method, responses, limits);
  if (!takesOne) writeAll(method, input, stream, responses).catch((thrown: unknown) => responses.abort(thrown));
  try {
    for await (const bytes of responses.from(stream)) yield decode(method.output, bytes);
  } finally {
    stream.cancel();
  }
}

async function onlyResponse(method: DescMethod, responses: AsyncIterable<Message>): Promise<Message> {
  let last: Message | undefined;
  for await (const response of responses) last = response;
  if (last) return last;
  throw new GantryError("INTERNAL", `The server ended ${method.name} without a response.`, { outcomeUnknown: true });
}

function callerOf(channel: Channel, method: DescMethod, timeoutMs: number | undefined): unknown {
  if (method.methodKind === "unary") {
    return async (request: unknown, options: ServiceCallOptions = {}): Promise<Message> => {
      checkFields("the call's options", options, SERVICE_CALL_RULES);
      const limits = { ...options, timeoutMs: options.timeoutMs ?? timeoutMs };
      return decode(method.output, await channel.unaryRaw(method, encodeRequest(method, request), limits));
    };
  }
  return (input: unknown, options: ServiceCallOptions = {}): unknown => {
    const responses = callStream(channel, method, input, options);
    return method.methodKind === "client_streaming" ? onlyResponse(method, responses) : responses;
  };
}

/**
 * Makes a client for `service`, from this module or from your own protobuf-es output, at `address` (`HOST:PORT`). It
 * connects on first use, and again whenever it must. Calls fail with a `GantryError`, and are not retried.
 */
export function createClient<Service extends GeneratedService>(
  service: Service,
  address: string,
  options: ServiceClientOptions = {},
): ServiceClient<Service> {
  if ((service as Partial<GeneratedService> | undefined)?.kind !== "service") {
    throw wrongType("The service", "a service that protobuf-es generated", service, "Give one such as Producer.");
  }
  text(address, "The address");
  checkFields("the options of createClient", options, CLIENT_RULES);
  const { token, tls, allowPlaintext, timeoutMs } = options;
  const channel = openChannel(address, { token, tls: clientTls(tls), allowPlaintext });
  const { methods } = service as GeneratedService as DescService;
  const calls = methods.map((method) => [method.localName, callerOf(channel, method, timeoutMs)]);
  return { ...Object.fromEntries(calls), close: (): void => channel.close() };
}
