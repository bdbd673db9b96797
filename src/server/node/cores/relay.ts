/**
 * Other nodes know one address for a broker, so their connection may reach any of its workers. A call that belongs to
 * another process is passed on as it is.
 */
import type { DescMethod, Message } from "@bufbuild/protobuf";
import { openPeerChannel, type PeerPort } from "../../../cluster/peers/peer-channel.js";
import { type GantryError, withOutcome } from "../../../common/model/errors.js";
import type { ClientStream, StreamListener } from "../../../common/rpc/client/channel.js";
import { decode, encode } from "../../../common/rpc/codec.js";
import type { CallInfo, DuplexStream, ServerStream } from "../../../common/rpc/server/server-stream.js";
import type {
  DuplexHandler,
  ServerStreamHandler,
  ServiceImplementation,
  UnaryHandler,
} from "../../../common/rpc/server/service.js";

/** In each direction of a stream. */
const BUFFERED_BYTES_MAX = 2 * 1024 * 1024;

/** Where a call goes, by its first request. Undefined if this process answers it. */
export type Router = (first: Message) => PeerPort | undefined;

/** `open` makes the call on a connection of its own, as the caller did. */
function relayResponses(
  stream: ServerStream,
  { address, credentials }: PeerPort,
  open: (channel: ReturnType<typeof openPeerChannel>, listener: StreamListener<Buffer>) => ClientStream,
): ClientStream {
  const channel = openPeerChannel(address, credentials);
  stream.onClose((): void => channel.close());
  const onward: ClientStream = open(channel, {
    message(bytes: Buffer): void {
      stream.write(bytes);
      if (stream.bufferedBytes > BUFFERED_BYTES_MAX) onward.pause();
    },
    end: (error: GantryError | undefined): void => stream.end(error),
  });
  stream.onFlush = (): void => void (stream.bufferedBytes <= BUFFERED_BYTES_MAX && onward.resume());
  // What has been passed on may still run.
  stream.onShutdown = (error: GantryError): void => stream.end(withOutcome(error, true));
  return onward;
}

function relayDuplex(method: DescMethod, stream: DuplexStream, port: PeerPort): void {
  const onward = relayResponses(stream, port, (channel, listener) => channel.duplexRaw(method, listener));
  let bufferedBytes = 0;
  stream.receive({
    message(request: Buffer): void {
      bufferedBytes += request.length;
      if (bufferedBytes > BUFFERED_BYTES_MAX) stream.pause();
      onward.write(request, (): void => {
        bufferedBytes -= request.length;
        if (bufferedBytes <= BUFFERED_BYTES_MAX) stream.resume();
      });
    },
    end: (): void => onward.end(),
  });
}

function relayedHandler(method: DescMethod, own: unknown, route: Router): unknown {
  if (method.methodKind === "bidi_streaming") {
    return (stream: DuplexStream): void =>
      stream.peek((first: Buffer): void => {
        const port = route(decode(method.input, first));
        if (port) relayDuplex(method, stream, port);
        else (own as DuplexHandler)(stream);
      });
  }
  if (method.methodKind === "server_streaming") {
    return (request: Message, stream: ServerStream): void | Promise<void> => {
      const port = route(request);
      if (!port) return (own as ServerStreamHandler)(request, stream);
      const bytes = encode(method.input, request);
      relayResponses(stream, port, (channel, listener) => channel.serverStreamRaw(method, bytes, listener));
    };
  }
  return async (request: Message, call: CallInfo): Promise<unknown> => {
    const port = route(request);
    if (!port) return (own as UnaryHandler)(request, call);
    const channel = openPeerChannel(port.address, port.credentials);
    const answer = channel.unaryRaw(method, encode(method.input, request));
    return decode(method.output, await answer.finally((): void => channel.close()));
  };
}

export function relayed(implementation: ServiceImplementation, route: Router): ServiceImplementation {
  const { service, handlers } = implementation;
  const entries = service.methods.map((method: DescMethod): [string, unknown] => [
    method.localName,
    relayedHandler(method, handlers[method.localName], route),
  ]);
  return { ...implementation, handlers: Object.fromEntries(entries) };
}
