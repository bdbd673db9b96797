/** The gRPC methods, called with Connect on the server that gave this page. */
import type {
  DescMessage,
  DescMethod,
  DescMethodServerStreaming,
  DescMethodUnary,
  MessageInitShape,
  MessageShape,
} from "@bufbuild/protobuf";
import { ConnectError } from "@connectrpc/connect";
import { createAsyncIterable } from "@connectrpc/connect/protocol";
import { createConnectTransport } from "@connectrpc/connect-web";
import { ErrorSchema } from "../../../gen/gantry/v1/error_pb.js";
import { errorFromProto } from "../../common/model/encoding/error-proto.js";
import { GantryError } from "../../common/model/errors.js";
import { session } from "./session.js";

type Method<Input, Output> = Pick<DescMethod, "name" | "parent"> & { input: Input; output: Output };

const CALL_MS_MAX = 15_000;
/** Three missed heartbeats. */
const SILENCE_MS_MAX = 15_000;

// The address is relative, since a proxy may serve the console under a path.
const transport = createConnectTransport({ baseUrl: "api", useBinaryFormat: true });

function credentials(): HeadersInit {
  return session.token ? { authorization: `Bearer ${session.token}` } : {};
}

function fail(caught: unknown): never {
  const [detail] = ConnectError.from(caught).findDetails(ErrorSchema);
  // An error without details is from the network, a proxy, or a server that is starting.
  if (!detail) {
    throw new GantryError("UNAVAILABLE", "The server does not answer.", {
      hint: "Check that it is running, or open the console of another node.",
      retryable: true,
      outcomeUnknown: true,
    });
  }
  if (detail.code === "UNAUTHENTICATED") session.refused();
  throw errorFromProto(detail);
}

export async function call<Input extends DescMessage, Output extends DescMessage>(
  method: Method<Input, Output>,
  request: MessageInitShape<Input>,
): Promise<MessageShape<Output>> {
  const { message } = await transport
    .unary(
      method as DescMethodUnary<Input, Output>,
      AbortSignal.timeout(CALL_MS_MAX),
      undefined,
      credentials(),
      request,
    )
    .catch(fail);
  return message;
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
    const { message: responses } = await transport.stream(
      method as DescMethodServerStreaming<Input, Output>,
      AbortSignal.any([signal, ended.signal]),
      undefined,
      credentials(),
      createAsyncIterable([request]),
    );
    for await (const response of responses) {
      clearTimeout(silence);
      silence = watch();
      yield response;
    }
  } catch (caught) {
    fail(caught);
  } finally {
    clearTimeout(silence);
    ended.abort();
  }
}
