import type { Socket } from "node:net";
import { atLimit } from "../../model/at-limit.js";
import { LIMITS } from "../../model/limits.js";
import { descriptorsFor } from "../../util/open-files.js";

export interface ConnectionLimits {
  readonly connections: number;
  readonly connectionsPerAddress: number;
  readonly newConnections: number;
}

/** The stated limits, or less where they would leave the log and the other nodes without file descriptors. */
export function connectionLimits(
  port: "grpc" | "rocketmq" | "http" = "grpc",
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
  standing: "new" | "client" | "node";
}

/**
 * The connections of one port. Nobody is turned away at the door, where a node looks like anyone else. A connection is
 * new until it makes a call as a client or a node, and new ones make room for each other.
 */
export class Connections {
  private readonly limits: ConnectionLimits;
  private readonly byPeer: Map<string, Entry> = new Map();
  /** By address, oldest first. */
  private readonly newcomers: Map<string, Set<Entry>> = new Map();
  private readonly clientsByAddress: Map<string, number> = new Map();
  private newcomerCount: number = 0;
  private clientCount: number = 0;

  constructor(limits: ConnectionLimits) {
    this.limits = limits;
  }

  /** Call it before any handshake. */
  add(socket: Socket): void {
    const address = socket.remoteAddress ?? "";
    const peer = `${address}:${socket.remotePort}`;
    const entry: Entry = { socket, address, standing: "new" };
    if (this.newcomerCount >= this.limits.newConnections) this.makeRoom();
    this.byPeer.set(peer, entry);
    this.newcomers.set(address, (this.newcomers.get(address) ?? new Set<Entry>()).add(entry));
    this.newcomerCount++;
    socket.once("close", (): void => {
      if (this.byPeer.get(peer) === entry) this.byPeer.delete(peer);
      this.uncount(entry);
    });
  }

  /** The connection from `peer`, HOST:PORT, has shown whose it is. Throws if there is no room for another client. */
  settle(peer: string, standing: "client" | "node"): void {
    const entry = this.byPeer.get(peer);
    if (entry?.standing !== "new") return;
    if (standing === "client") {
      const { connections, connectionsPerAddress } = this.limits;
      const hint = "Share one client in each process, and close those that are done.";
      const fromAddress = this.clientsByAddress.get(entry.address) ?? 0;
      if (fromAddress >= connectionsPerAddress) throw atLimit("connections from one address", fromAddress, hint);
      if (this.clientCount >= connections) throw atLimit("connections", connections, hint);
      this.clientsByAddress.set(entry.address, fromAddress + 1);
      this.clientCount++;
    }
    this.uncount(entry);
    entry.standing = standing;
  }

  /** Closes the oldest new connection of the address that has most. */
  private makeRoom(): void {
    let most = new Set<Entry>();
    for (const entries of this.newcomers.values()) if (entries.size > most.size) most = entries;
    const [oldest] = most;
    this.uncount(oldest!);
    oldest!.socket.destroy();
  }

  private uncount(entry: Entry): void {
    const { address, standing } = entry;
    if (standing === "client") {
      const left = this.clientsByAddress.get(address)! - 1;
      if (left > 0) this.clientsByAddress.set(address, left);
      else this.clientsByAddress.delete(address);
      this.clientCount--;
    } else if (this.newcomers.get(address)?.delete(entry)) {
      if (this.newcomers.get(address)!.size === 0) this.newcomers.delete(address);
      this.newcomerCount--;
    }
  }
}
