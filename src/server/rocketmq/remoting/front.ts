/** RocketMQ's Remoting protocol, as a front on the operations. One port is both name server and broker. */
import type { Socket } from "node:net";
import type { GantryError } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { PortLimits } from "../../../common/rpc/server/limits/admission.js";
import { connectionLimits, Connections } from "../../../common/rpc/server/limits/connections.js";
import { HeldBytes } from "../../../common/rpc/server/limits/held-bytes.js";
import type { Timer } from "../../../common/util/clock.js";
import { OPTIONAL_TLS } from "../optional-tls.js";
import type { PortOptions } from "../port-options.js";
import { Warnings } from "../warnings.js";
import { Rejection } from "./errors.js";
import { Names } from "./names.js";
import { RequestRouter, type RequestCount } from "./request-router.js";
import type { FrontContext, Service } from "./service.js";
import { createServices } from "./services.js";
import { RESPONSE } from "./wire/codes.js";
import { Connection, type ConnectionOwner } from "./wire/connection.js";

export interface RemotingOptions extends PortOptions {
  /** HOST:PORT for routes. Default: whichever address each client reached. */
  readonly advertised: string | undefined;
  readonly limits?: Partial<PortLimits> | undefined;
}

/** How long a stopping server waits for open requests, and then for clients to read the answers. */
const SHUTDOWN_GRACE_MS = 2000;
/** Connections that have made no valid request yet share this part of the port's bytes in flight. */
const NEW_CONNECTIONS_SHARE = 1 / 8;
const TLS_ONLY = new Rejection(
  RESPONSE.noPermission,
  "This port takes only TLS. Turn it on in the client: in Java, with setUseTLS(true).",
);

export class RemotingFront {
  private readonly context: FrontContext;
  private readonly services: readonly Service[];
  private readonly router: RequestRouter;
  private readonly open: Set<Connection> = new Set();
  private dropped: number = 0;
  private isClosing: boolean = false;

  constructor(private readonly options: RemotingOptions) {
    const { listener, api, directory, access, namespaces, tls, clock, logger } = options;
    const limits = { ...LIMITS, ...connectionLimits("remoting"), ...options.limits };
    const connections = new Connections(limits);
    const warnings = new Warnings(logger, clock);
    this.context = { api, directory, access, clock, logger, warnings, closed: () => this.isClosing };
    this.services = createServices(this.context);
    this.router = new RequestRouter(this.context, { names: new Names(namespaces), connections, limits }, this.services);

    const owner = this.ownerOfConnections(limits);
    const refuser: ConnectionOwner = {
      ...owner,
      request: (connection, command) => this.router.fail(connection, command, TLS_ONLY),
    };
    // With "h2" on offer a gRPC client gets as far as its preface, by which it is recognized.
    const connect = (tls ?? OPTIONAL_TLS).terminate(
      ["h2"],
      (socket) => this.add(socket, owner),
      (socket) => this.add(socket, refuser),
    );
    listener.accept((socket) => {
      connections.add(socket);
      connect(socket);
    });
  }

  measure(): { connections: number; dropped: number; requests: RequestCount[] } {
    return { connections: this.open.size, dropped: this.dropped, requests: this.router.counts() };
  }

  /** Refuses new requests, lets open ones finish, and cuts whatever is left after a short grace. */
  async close(): Promise<void> {
    const { listener, clock } = this.options;
    let grace: Timer | undefined;
    const late = new Promise<void>((resolve) => (grace = clock.after(SHUTDOWN_GRACE_MS, resolve)));
    this.isClosing = true;
    listener.stopAccepting();
    try {
      await Promise.all(this.services.map(async (service) => service.close?.()));
      await Promise.race([this.router.untilIdle(), late]);
      const closing = [...this.open].map((connection) => {
        connection.close();
        return new Promise<void>((closed) => connection.onClose(closed));
      });
      await Promise.race([Promise.all(closing), late]);
    } finally {
      grace?.cancel();
      listener.close();
    }
  }

  private ownerOfConnections({ bytesInFlight, bytesInFlightPerConnection }: PortLimits): ConnectionOwner {
    const budget = (name: string, inAll: number): HeldBytes =>
      new HeldBytes(name, { perConnection: bytesInFlightPerConnection, inAll });
    return {
      clock: this.options.clock,
      advertised: this.options.advertised,
      requestBytes: {
        admitted: budget("request bytes in flight", bytesInFlight),
        new: budget("request bytes of new connections", bytesInFlight * NEW_CONNECTIONS_SHARE),
      },
      responseBytes: budget("response bytes in flight", bytesInFlight),
      request: (connection, command, oversizedBytes) => this.router.dispatch(connection, command, oversizedBytes),
      dropping: (connection, reason) => this.noteDrop(connection, reason),
    };
  }

  private add(socket: Socket, owner: ConnectionOwner): void {
    const connection = new Connection(socket, owner);
    this.open.add(connection);
    connection.onClose(() => this.open.delete(connection));
  }

  private noteDrop({ remote }: Connection, reason: GantryError | "grpc"): void {
    const { warnings } = this.context;
    this.dropped++;
    if (reason !== "grpc") {
      return warnings.warn(remote.text, "Closed a connection to the Remoting port", { reason: reason.message });
    }
    warnings.warn(remote.text, "A gRPC client dialled the port for RocketMQ's classic clients", {
      hint: "Give RocketMQ's gRPC clients the address of --rocketmq, and Gantry's that of --listen.",
    });
  }
}
