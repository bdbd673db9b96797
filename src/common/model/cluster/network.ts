import type { DescMessage, DescMethodBiDiStreaming, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import type { GantryError } from "../errors.js";

/**
 * One end of a stream between two nodes. Messages arrive in order, each once, until it breaks; a broken network may also
 * just go silent. It has no flow control of its own, so whoever sends much waits for confirmations.
 */
export interface Link<Out extends DescMessage> {
  /** Does nothing once the link is closed. The message is encoded before this returns. */
  send(message: MessageInitShape<Out>): void;
  /** This end's listener is not called again. The error that the accepting end gives reaches the dialling end. */
  close(error?: GantryError): void;
}

export interface LinkListener<In extends DescMessage> {
  /** If this throws, the link is closed with that error, and `closed` is called. */
  message(message: MessageShape<In>): void;
  /** The other end closed, or the connection broke or could not be made. */
  closed(error: GantryError): void;
}

/** Takes a link that another node has dialled. */
export type Acceptor<In extends DescMessage, Out extends DescMessage> = (link: Link<Out>) => LinkListener<In>;

/** The network is handed in, so that a simulation can delay, cut and replay it. */
export interface Network {
  /** Never calls `listener` before it returns. */
  dial<In extends DescMessage, Out extends DescMessage>(
    address: string,
    method: DescMethodBiDiStreaming<In, Out>,
    listener: LinkListener<Out>,
  ): Link<In>;
}
