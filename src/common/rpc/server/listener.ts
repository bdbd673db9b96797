/** A bound port. It is taken before anything else starts, so that a port in use is reported at once. */
import { once } from "node:events";
import net from "node:net";
import { GantryError } from "../../model/errors.js";
import { formatAddress, parseAddress } from "../address.js";

function cannotListen(address: string, flag: string, caught: NodeJS.ErrnoException): GantryError {
  const refuse = (why: string, hint: string): GantryError =>
    new GantryError("ADDRESS_UNUSABLE", `Cannot listen on ${address}: ${why}.`, { hint, cause: caught });
  switch (caught.code) {
    case "EADDRINUSE":
      return refuse("the port is in use", `Stop the program that has it, or choose another port with ${flag}.`);
    case "EACCES":
      return refuse("this user may not use that port", `Choose a port above 1023 with ${flag}.`);
    default:
      return refuse(
        `this machine has no such address (${caught.code ?? caught.message})`,
        `Give ${flag} one of its own addresses, such as 127.0.0.1.`,
      );
  }
}

/** Connections that may wait for `accept`. */
const EARLY_CONNECTIONS_MAX = 1024;

export class Listener {
  /** With the port that was really bound. */
  readonly address: string;
  private readonly sockets: Set<net.Socket> = new Set();
  private handler: ((socket: net.Socket) => void) | undefined;

  private constructor(
    private readonly server: net.Server,
    host: string,
  ) {
    this.address = formatAddress({ host, port: (server.address() as net.AddressInfo).port });
    // Failing to accept one connection, for lack of file descriptors, must not end the process.
    server.on("error", (): void => undefined);
    server.on("connection", (socket: net.Socket): void => {
      this.sockets.add(socket);
      socket.on("error", (): void => undefined).on("close", (): void => void this.sockets.delete(socket));
      if (this.handler) this.handler(socket);
      else if (this.sockets.size > EARLY_CONNECTIONS_MAX) socket.destroy();
    });
  }

  /** `flag` is the setting that gave the address. */
  static async bind(address: string, flag: string = "--listen"): Promise<Listener> {
    const { host, port } = parseAddress(address);
    const server = net.createServer({ noDelay: true, pauseOnConnect: true });
    try {
      await once(server.listen({ host, port }), "listening");
    } catch (caught) {
      throw cannotListen(address, flag, caught as NodeJS.ErrnoException);
    }
    return new Listener(server, host);
  }

  /** Hands over the connections that have waited, and all later ones. */
  accept(handler: (socket: net.Socket) => void): void {
    this.handler = (socket: net.Socket): void => {
      handler(socket);
      socket.resume();
    };
    for (const socket of this.sockets) this.handler(socket);
  }

  /** Frees the port, and leaves open connections alone. */
  stopAccepting(): void {
    if (this.server.listening) this.server.close();
  }

  close(): void {
    this.stopAccepting();
    for (const socket of this.sockets) socket.destroy();
  }
}
