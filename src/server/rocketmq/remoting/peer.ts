import type { Command, Content } from "./wire/command.js";
import type { Literal } from "./wire/output-buffer.js";

/** An IP address and a port. */
export interface Host {
  /** IP:PORT. */
  readonly text: string;
  /** As records and offset ids hold it: 4 or 16 bytes of address, and an i32 port. */
  readonly bytes: Buffer;
  /** The same bytes in upper-case hex. */
  readonly hex: Literal;
}

/** A client's connection, as handlers see it. One connection carries all the groups of a client instance. */
export interface Peer {
  readonly remote: Host;
  /** HOST:PORT at which this client reaches this port. Routes name it. */
  readonly brokerAddress: string;
  /** The same as an IP address, for records and offset ids. */
  readonly storeHost: Host;
  readonly closed: boolean;
  /** False while the client is behind with reading. Writing is then still possible, but adds to its buffer. */
  hasRoom(): boolean;
  /** Reads no more requests until the function that it returns is called, once. */
  pause(): () => void;
  /** Sends a one-way request. Nothing happens on a closed connection. */
  notify(code: number, content: Content): void;
  /** Sends a request. Undefined if the connection closes or the time passes first. */
  call(code: number, content: Content, timeoutMs: number): Promise<Command | undefined>;
  /**
   * `listener` runs once, after the handlers of all the requests that were read have started, and at once if the
   * connection is closed. Returns the function that removes it.
   */
  onClose(listener: () => void): () => void;
}
