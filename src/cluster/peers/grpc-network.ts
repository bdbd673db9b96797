/**
 * Links over gRPC. Each has a connection of its own, which ends with it. So a heartbeat never waits behind log bytes,
 * and dialling again is a fresh try, with no backoff to wait for and no dead connection to reuse.
 */
import type { DescMessage, DescMethodBiDiStreaming, DescService, MessageInitShape } from "@bufbuild/protobuf";
import { GantryError } from "../../common/model/errors.js";
import type { Acceptor, Link, LinkListener, Network } from "../../common/model/cluster/network.js";
import type { Channel, ClientStream } from "../../common/rpc/client/channel.js";
import { decode, encode } from "../../common/rpc/codec.js";
import type { DuplexStream } from "../../common/rpc/server/server-stream.js";
import type { ServiceImplementation } from "../../common/rpc/server/service.js";
import { encodeForLink } from "./link-codec.js";
import { linkClosed, openPeerChannel, type PeerCredentials } from "./peer-channel.js";

/** Replaces the hint that is meant for a client with one for an operator. */
function peerError(error: GantryError): GantryError {
  if (!error.unreachable) return error;
  return new GantryError("UNAVAILABLE", error.reason, {
    hint: "Check that it is running, that this address reaches it from here (see --advertise), and that both have the same TLS settings.",
    retryable: true,
  });
}

export class GrpcNetwork implements Network {
  private readonly links: Set<(error: GantryError) => void> = new Set();
  private closed: boolean = false;

  constructor(private readonly credentials?: PeerCredentials) {}

  dial<In extends DescMessage, Out extends DescMessage>(
    address: string,
    method: DescMethodBiDiStreaming<In, Out>,
    listener: LinkListener<Out>,
  ): Link<In> {
    let channel: Channel | undefined;
    let stream: ClientStream | undefined;
    const close = (): void => {
      this.links.delete(fail);
      channel?.close();
    };
    const fail = (error: GantryError): void => {
      if (!this.links.has(fail)) return;
      close();
      listener.closed(error);
    };
    this.links.add(fail);
    try {
      if (this.closed) throw stopping();
      channel = openPeerChannel(address, this.credentials);
      stream = channel.duplexRaw(method, {
        message: (bytes: Buffer): void => listener.message(decode(method.output, bytes)),
        end: (error: GantryError | undefined): void =>
          fail(error ? peerError(error) : linkClosed(`The node at ${address} closed the link.`)),
      });
    } catch (caught) {
      queueMicrotask((): void => fail(GantryError.from(caught)));
    }
    return { send: (message: MessageInitShape<In>): void => stream?.write(encode(method.input, message)), close };
  }

  /** Open links break, and later ones cannot be made. */
  close(): void {
    this.closed = true;
    for (const fail of [...this.links]) fail(stopping());
  }
}

function stopping(): GantryError {
  return linkClosed("This node is shutting down.");
}

function acceptLink<In extends DescMessage, Out extends DescMessage>(
  { input, output }: { input: In; output: Out },
  acceptor: Acceptor<In, Out>,
  stream: DuplexStream<Out>,
): void {
  let closedHere = false;
  const listener = acceptor({
    send: (message: MessageInitShape<Out>): void => stream.write(encodeForLink(output, message)),
    close: (error?: GantryError): void => {
      closedHere = true;
      stream.end(error);
    },
  });
  let failure: GantryError | undefined;
  stream.onClose((): void => {
    if (closedHere) return;
    listener.closed(failure ?? (stream.closedByClient ? linkClosed("The other node closed the link.") : stopping()));
  });
  const fail = (error: GantryError): void => stream.end((failure = error));
  stream.receive({
    message: (bytes: Buffer): void => {
      try {
        listener.message(decode(input, bytes));
      } catch (caught) {
        fail(GantryError.from(caught));
      }
    },
    end: (): void => fail(linkClosed("The other node closed the link.")),
  });
}

export type Acceptors<Service extends DescService> = {
  [Name in keyof Service["method"]]: Acceptor<Service["method"][Name]["input"], Service["method"][Name]["output"]>;
};

/** Serves the links that other nodes dial. Every method of `service` streams both ways. */
export function linkService<Service extends DescService>(
  service: Service,
  acceptors: Acceptors<Service>,
): ServiceImplementation {
  const handlers: Record<string, (stream: DuplexStream) => void> = {};
  for (const method of service.methods) {
    const acceptor = acceptors[method.localName] as Acceptor<DescMessage, DescMessage>;
    handlers[method.localName] = (stream: DuplexStream): void => acceptLink(method, acceptor, stream);
  }
  return { service, handlers, unlisted: true };
}
