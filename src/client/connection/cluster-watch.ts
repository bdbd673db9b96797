/** A client's one stream of route changes. It is open while something in the client has a leader to follow. */
import { NameServer, WatchClusterResponseSchema } from "../../../gen/gantry/v1/name_server_pb.js";
import type { GantryError } from "../../common/model/errors.js";
import { decode } from "../../common/rpc/codec.js";
import type { RouteCache } from "../../common/rpc/client/route-cache.js";
import { isTransient } from "./failures.js";
import type { Servers } from "./servers.js";
import { Backoff } from "./retry.js";
import { type ServerHealth, WatchedStream } from "./watched-stream.js";

const AFTER_REFUSAL_MS = 5000;

export class ClusterWatch {
  /** The addresses at which the stream has failed since its last response. */
  private readonly failed: Set<string> = new Set();
  private stream: WatchedStream | undefined;
  private retryTimer: NodeJS.Timeout | undefined;
  private wanted: boolean = false;
  private readonly backoff: Backoff = new Backoff();

  constructor(
    private readonly connection: ServerHealth & { readonly routes: RouteCache },
    private readonly servers: Servers,
  ) {}

  /** The stream is open to a name server, which leads no shard and so cannot freeze together with a leader. */
  get hearsNameServer(): boolean {
    return this.stream !== undefined && this.backoff.failures === 0 && !this.isBroker(this.stream.channel.address);
  }

  /** Opens, moves or closes the stream, as needed. */
  review(wanted: boolean): void {
    this.wanted = wanted;
    if (!wanted) {
      clearTimeout(this.retryTimer);
      this.retryTimer = undefined;
    }
    if (this.stream && (!wanted || this.shouldMove(this.stream.channel.address))) {
      this.stream.cancel();
      this.stream = undefined;
    }
    if (wanted && !this.stream && !this.retryTimer) this.open(this.choose());
  }

  private isBroker(address: string): boolean {
    return this.connection.routes.brokerAt(address) !== undefined;
  }

  /** The stream stays on a name server that is only suspect: while a name server is frozen, no route changes. */
  private shouldMove(address: string): boolean {
    const { servers } = this;
    const isBad = this.isBroker(address) ? servers.isSuspect(address) : servers.isAbandoned(address);
    return isBad && !servers.isSuspect(this.choose());
  }

  private choose(): string {
    const { servers, failed } = this;
    const all = servers.all();
    if (all.every((address: string): boolean => failed.has(address))) failed.clear();
    const rank = (address: string): number =>
      4 * Number(failed.has(address)) + 2 * Number(servers.isSuspect(address)) + Number(this.isBroker(address));
    return all.sort((a: string, b: string): number => rank(a) - rank(b))[0]!;
  }

  private open(address: string): void {
    const { connection } = this;
    const channel = this.servers.channelTo(address);
    const stream = new WatchedStream(connection, channel, NameServer.method.watchCluster, Buffer.alloc(0), {
      message: (bytes: Buffer): void => {
        this.failed.clear();
        this.backoff.reset();
        if (bytes.length > 0) connection.routes.learnAll(decode(WatchClusterResponseSchema, bytes), address);
      },
      end: (error: GantryError | undefined): void => {
        if (this.stream === stream) this.broken(address, error);
      },
    });
    this.stream = stream;
  }

  private broken(address: string, error: GantryError | undefined): void {
    this.stream = undefined;
    this.failed.add(address);
    const delayMs = this.backoff.nextDelayMs();
    this.retryTimer = setTimeout(
      (): void => {
        this.retryTimer = undefined;
        this.review(this.wanted);
      },
      error && !isTransient(error) ? AFTER_REFUSAL_MS : delayMs,
    );
  }
}
