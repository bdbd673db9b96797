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

/** `flag` is the setting that gave the address. */
export type Bind = (address: string, flag: string) => Promise<Listener>;

export class Listener {
  private readonly sockets: Set<net.Socket> = new Set();
  private handler: ((socket: net.Socket) => void) | undefined;
  private passOn: ((socket: net.Socket) => boolean) | undefined;
  private isAccepting: boolean = true;

  /** `address` has the port that was really bound. Without `server`, another process has the port and calls `add`. */
  constructor(
    readonly address: string,
    private readonly server?: net.Server,
  ) {
    // Failing to accept one connection, for lack of file descriptors, must not end the process.
    server?.on("error", (): void => undefined);
    server?.on("connection", (socket: net.Socket): void => this.add(socket));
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
    return new Listener(formatAddress({ host, port: (server.address() as net.AddressInfo).port }), server);
  }

  add(socket: net.Socket): void {
    socket.on("error", (): void => undefined);
    if (!this.isAccepting) return void socket.destroy();
    if (this.passOn?.(socket)) return;
    this.sockets.add(socket.on("close", (): void => void this.sockets.delete(socket)));
    if (this.handler) this.handler(socket);
    else if (this.sockets.size > EARLY_CONNECTIONS_MAX) socket.destroy();
  }

  /** Offers `passOn` the connections that wait, and all later ones, unread. It returns false for one that should stay. */
  divert(passOn: (socket: net.Socket) => boolean): void {
    this.passOn = passOn;
    if (this.handler) return;
    for (const socket of this.sockets) if (passOn(socket)) this.sockets.delete(socket);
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
    this.isAccepting = false;
    if (this.server?.listening) this.server.close();
  }

  close(): void {
    this.stopAccepting();
    for (const socket of this.sockets) socket.destroy();
  }
}
