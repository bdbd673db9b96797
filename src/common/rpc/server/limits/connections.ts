/**
 * The connections of one port. None is refused when it is accepted, because a node cannot be told from a client yet. A
 * connection is "new" until it makes a call as a client or a node. At the limit of new ones, an older new one is
 * closed.
 */
import type { Socket } from "node:net";
import { atLimit } from "../../../model/at-limit.js";
import { LIMITS } from "../../../model/limits.js";
import { descriptorsFor } from "../../../util/open-files.js";

export interface ConnectionLimits {
  readonly connections: number;
  readonly connectionsPerAddress: number;
  readonly newConnections: number;
}

/** The stated limits, or less where they would leave the log and the other nodes without file descriptors. */
export function connectionLimits(
  port: "grpc" | "rocketmq" | "remoting" | "http" = "grpc",
  stated: ConnectionLimits = LIMITS,
): ConnectionLimits {
  const connections = descriptorsFor(`${port}Connections`, stated.connections);
  return {
    connections,
    connectionsPerAddress: Math.min(stated.connectionsPerAddress, Math.ceil(connections / 2)),
    newConnections: descriptorsFor(`${port}NewConnections`, stated.newConnections),
  };
}

interface Entry {
  readonly socket: Socket;
  readonly address: string;
  kind: "new" | "client" | "node";
}

export class Connections {
  private readonly byPeer: Map<string, Entry> = new Map();
  /** By address, oldest first. */
  private readonly newByAddress: Map<string, Set<Entry>> = new Map();
  private readonly clientsByAddress: Map<string, number> = new Map();
  private newCount: number = 0;
  private clientCount: number = 0;

  constructor(private readonly limits: ConnectionLimits) {}

  /** Call it before any handshake. */
  add(socket: Socket): void {
    const address = socket.remoteAddress ?? "";
    const peer = `${address}:${socket.remotePort}`;
    const entry: Entry = { socket, address, kind: "new" };
    if (this.newCount >= this.limits.newConnections) this.makeRoom();
    this.byPeer.set(peer, entry);
    this.newByAddress.set(address, (this.newByAddress.get(address) ?? new Set<Entry>()).add(entry));
    this.newCount++;
    socket.once("close", (): void => {
      if (this.byPeer.get(peer) === entry) this.byPeer.delete(peer);
      this.uncount(entry);
    });
  }

  /**
   * Records whether the connection from `peer` (HOST:PORT) is a client's or a node's. Throws if there is no room for
   * another client.
   */
  classify(peer: string, kind: "client" | "node"): void {
    const entry = this.byPeer.get(peer);
    if (entry?.kind !== "new") return;
    if (kind === "client") {
      const { connections, connectionsPerAddress } = this.limits;
      const hint = "Share one client in each process, and close those that are done.";
      const fromAddress = this.clientsByAddress.get(entry.address) ?? 0;
      if (fromAddress >= connectionsPerAddress) throw atLimit("connections from one address", fromAddress, hint);
      if (this.clientCount >= connections) throw atLimit("connections", connections, hint);
      this.clientsByAddress.set(entry.address, fromAddress + 1);
      this.clientCount++;
    }
    this.uncount(entry);
    entry.kind = kind;
  }

  /** Closes the oldest new connection of the address that has most. */
  private makeRoom(): void {
    let most = new Set<Entry>();
    for (const entries of this.newByAddress.values()) if (entries.size > most.size) most = entries;
    const [oldest] = most;
    this.uncount(oldest!);
    oldest!.socket.destroy();
  }

  private uncount(entry: Entry): void {
    const { address, kind } = entry;
    if (kind === "client") {
      const left = this.clientsByAddress.get(address)! - 1;
      if (left > 0) this.clientsByAddress.set(address, left);
      else this.clientsByAddress.delete(address);
      this.clientCount--;
    } else if (this.newByAddress.get(address)?.delete(entry)) {
      if (this.newByAddress.get(address)!.size === 0) this.newByAddress.delete(address);
      this.newCount--;
    }
  }
}
