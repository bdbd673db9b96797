import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Server, type Socket } from "node:net";

/** A forwarder on loopback that can lose what passes through it. */
export class TcpProxy {
  /** Bytes that `dropReplies` has swallowed. */
  droppedBytes = 0;
  private readonly sockets = new Set<Socket>();
  private dropping = false;
  private refusing = false;

  private constructor(
    private readonly server: Server,
    /** HOST:PORT. New connections go here. */
    public target: string,
  ) {
    server.on("connection", (client) => this.forward(client));
  }

  static async start(target: string): Promise<TcpProxy> {
    const server = createServer({ noDelay: true }).listen(0, "127.0.0.1");
    await once(server, "listening");
    return new TcpProxy(server, target);
  }

  get address(): string {
    return `127.0.0.1:${(this.server.address() as AddressInfo).port}`;
  }

  /** Requests still arrive, but nothing comes back until `cut`. */
  dropReplies(): void {
    this.dropping = true;
  }

  /** Breaks every connection. New ones work. */
  cut(): void {
    this.dropping = false;
    for (const socket of this.sockets) socket.destroy();
  }

  /** Breaks every connection, and new ones too until `restore`. */
  refuse(): void {
    this.refusing = true;
    this.cut();
  }

  restore(): void {
    this.refusing = false;
  }

  async close(): Promise<void> {
    this.refuse();
    await new Promise((resolve) => this.server.close(resolve));
  }

  private forward(client: Socket): void {
    if (this.refusing) return void client.destroy();
    const colon = this.target.lastIndexOf(":");
    const upstream = connect({
      host: this.target.slice(0, colon),
      port: Number(this.target.slice(colon + 1)),
      noDelay: true,
    });
    for (const socket of [client, upstream]) {
      this.sockets.add(socket);
      socket.on("error", () => undefined);
      socket.on("close", () => {
        this.sockets.delete(socket);
        upstream.destroy();
        if (socket === client || this.dropping) client.destroy();
        else client.end();
      });
    }
    client.pipe(upstream);
    upstream.on("data", (bytes: Buffer) => {
      if (this.dropping) this.droppedBytes += bytes.length;
      else if (!client.write(bytes)) upstream.pause();
    });
    client.on("drain", () => upstream.resume());
  }
}
