/** One client's socket: frames in and out, the server's own calls, and the memory that both directions hold. */
import type { Socket } from "node:net";
import { GantryError } from "../../../../common/model/errors.js";
import { parseAddress } from "../../../../common/rpc/address.js";
import type { HeldBytes, Holding } from "../../../../common/rpc/server/limits/held-bytes.js";
import type { Clock, Timer } from "../../../../common/util/clock.js";
import { hostOf } from "../messages/hosts.js";
import type { Host, Peer } from "../peer.js";
import { type Command, type Content, FLAG } from "./command.js";
import { FrameReader } from "./frame-reader.js";
import { FrameWriter } from "./frame-writer.js";

const MIB = 1024 * 1024;
/** Past this much unsent, handlers are told that there is no room, and past twice that no request is read. */
const ROOM_BYTES = 4 * MIB;
/** This much is written without waiting for the turn's end, so that the client can start on it. */
const FLUSH_BYTES = 64 * 1024;
/** Counted in ticks, so that a server that was frozen does not take its clients for idle. */
const TICK_MS = 10_000;
/** Two minutes, as in RocketMQ. Clients ask for routes and send heartbeats every 30 s. */
const IDLE_TICKS_MAX = 12;
/** A small frame can take long, as a body that expands does. Past this, the rest of a chunk waits for the next turn. */
const TURN_MS = 10;
const HTTP2_PREFACE = "PRI * HT";

export interface ConnectionOwner {
  readonly clock: Clock;
  /** HOST:PORT for routes, if it is not the socket's own. */
  readonly advertised: string | undefined;
  /** Unfinished frames. Connections without a valid request have a smaller budget, so they cannot crowd others out. */
  readonly requestBytes: { readonly admitted: HeldBytes; readonly new: HeldBytes };
  readonly responseBytes: HeldBytes;
  /** `oversizedBytes` is the size of a body that was not read. */
  request(connection: Connection, command: Command, oversizedBytes?: number): void;
  /** The server is about to close the connection, for this reason. */
  dropping(connection: Connection, reason: GantryError | "grpc"): void;
}

export class Connection implements Peer {
  readonly remote: Host;
  readonly brokerAddress: string;
  readonly storeHost: Host;
  /** As `Connections` knows it. */
  readonly peerKey: string;
  closed: boolean = false;
  /** It has made a request with a valid credential, or needed none. */
  isAdmitted: boolean = false;
  /** Requests whose handlers have not finished, and their size. */
  openRequests: number = 0;
  openBytes: number = 0;

  private readonly reader: FrameReader;
  private readonly unfinished: Holding;
  private readonly unsent: Holding;
  private unfinishedBudget: HeldBytes;
  private readonly calls: Map<number, (response: Command | undefined) => void> = new Map();
  private readonly closeListeners: Set<() => void> = new Set();
  private readonly output: FrameWriter = new FrameWriter();
  private sentListeners: (() => void)[] = [];
  private lastOpaque: number = 0;
  private pauses: number = 0;
  private turnEndsAtMs: number = 0;
  private idleTicks: number = 0;
  private ticker: Timer;

  constructor(
    private readonly socket: Socket,
    private readonly owner: ConnectionOwner,
  ) {
    const { remoteAddress = "", remotePort = 0, localAddress = "", localPort = 0 } = socket;
    const local = hostOf(localAddress, localPort);
    const advertised = owner.advertised === undefined ? undefined : parseAddress(owner.advertised);
    this.remote = hostOf(remoteAddress, remotePort);
    this.peerKey = `${remoteAddress}:${remotePort}`;
    this.brokerAddress = owner.advertised ?? local.text;
    this.storeHost = advertised ? hostOf(advertised.host, advertised.port, localAddress) : local;

    const call = {
      connection: this,
      evictable: true,
      evict: (why: (unknown: boolean) => GantryError) => this.drop(why(false)),
    };
    this.unfinished = { call, bytes: 0 };
    this.unsent = { call, bytes: 0 };
    this.unfinishedBudget = owner.requestBytes.new;
    this.reader = new FrameReader({
      wantsMore: () => this.wantsMore(),
      frame: (command) => this.receive(command),
      oversized: (command, bodyBytes) => this.receive(command, bodyBytes),
    });
    this.ticker = owner.clock.after(TICK_MS, () => this.tick());
    socket.setNoDelay().on("data", (chunk: Buffer) => this.read(chunk));
    socket.once("close", () => this.release());
  }

  hasRoom(): boolean {
    return !this.closed && this.socket.writableLength + this.output.bytes < ROOM_BYTES;
  }

  pause(): () => void {
    this.pauses++;
    this.adjustFlow();
    return (): void => {
      this.pauses--;
      this.adjustFlow();
    };
  }

  respond(opaque: number, code: number, content: Content): void {
    this.write(code, opaque, FLAG.response, content);
  }

  notify(code: number, content: Content): void {
    this.write(code, this.nextOpaque(), FLAG.oneWay, content);
  }

  call(code: number, content: Content, timeoutMs: number): Promise<Command | undefined> {
    if (this.closed) return Promise.resolve(undefined);
    const opaque = this.nextOpaque();
    return new Promise((resolve) => {
      const finish = (response: Command | undefined): void => {
        timer.cancel();
        this.calls.delete(opaque);
        resolve(response);
      };
      const timer = this.owner.clock.after(timeoutMs, () => finish(undefined));
      this.calls.set(opaque, finish);
      this.write(code, opaque, 0, content);
    });
  }

  onClose(listener: () => void): () => void {
    if (this.closed) listener();
    else this.closeListeners.add(listener);
    return (): void => void this.closeListeners.delete(listener);
  }

  /** Sends what has been written first. A client that does not read it is cut off as idle. */
  close(): void {
    this.flush();
    this.socket.destroySoon();
  }

  private read(chunk: Buffer): void {
    if (this.socket.destroyed) return;
    this.turnEndsAtMs = this.owner.clock.monotonicMs() + TURN_MS;
    try {
      const taken = this.reader.read(chunk);
      if (taken < chunk.length && !this.socket.destroyed) this.socket.unshift(chunk.subarray(taken));
    } catch (caught) {
      const isGrpc = chunk.toString("latin1", 0, HTTP2_PREFACE.length) === HTTP2_PREFACE;
      return this.drop(isGrpc ? "grpc" : GantryError.from(caught));
    }
    if (this.isAdmitted && this.unfinishedBudget !== this.owner.requestBytes.admitted) {
      this.unfinishedBudget.release(this.unfinished);
      this.unfinishedBudget = this.owner.requestBytes.admitted;
    }
    this.unfinishedBudget.change(this.unfinished, this.reader.heldBytes - this.unfinished.bytes);
  }

  private wantsMore(): boolean {
    const { clock } = this.owner;
    if (this.pauses === 0 && clock.monotonicMs() >= this.turnEndsAtMs) clock.after(0, this.pause());
    return this.pauses === 0;
  }

  private receive(command: Command, oversizedBytes?: number): void {
    if (command.flag & FLAG.response) this.calls.get(command.opaque)?.(command);
    else this.owner.request(this, command, oversizedBytes);
    if (this.isAdmitted) this.idleTicks = 0;
  }

  private nextOpaque(): number {
    return (this.lastOpaque = (this.lastOpaque + 1) & 0x7fffffff);
  }

  /** The frames of one turn leave in one write: a sync mostly answers many sends at once. */
  private write(code: number, opaque: number, flag: number, content: Content): void {
    if (!this.socket.writable) return;
    if (this.output.bytes === 0) this.owner.clock.after(0, this.flush);
    this.output.add(code, opaque, flag, content);
    if (content.sent) this.sentListeners.push(content.sent);
    if (this.output.bytes >= FLUSH_BYTES) this.flush();
  }

  private readonly flush: () => void = (): void => {
    const { socket, sentListeners } = this;
    const parts = this.output.take();
    this.sentListeners = [];
    if (parts.length === 0 || !socket.writable) return;
    const written = (): void => {
      for (const sent of sentListeners) sent();
      this.countUnsent();
    };
    socket.cork();
    for (const [index, part] of parts.entries()) socket.write(part, index === parts.length - 1 ? written : undefined);
    socket.uncork();
    this.countUnsent();
  };

  private readonly countUnsent: () => void = (): void => {
    if (this.socket.destroyed) return;
    this.owner.responseBytes.change(this.unsent, this.socket.writableLength - this.unsent.bytes);
    this.adjustFlow();
  };

  private adjustFlow(): void {
    const shouldPause = this.pauses > 0 || this.socket.writableLength >= 2 * ROOM_BYTES;
    if (shouldPause === this.socket.isPaused()) return;
    if (shouldPause) this.socket.pause();
    else this.socket.resume();
  }

  /** A client that trickles a frame, or has stopped reading, completes no request either. */
  private tick(): void {
    if (this.pauses === 0 && ++this.idleTicks > IDLE_TICKS_MAX) return void this.socket.destroy();
    this.ticker = this.owner.clock.after(TICK_MS, () => this.tick());
  }

  private drop(reason: GantryError | "grpc"): void {
    if (this.socket.destroyed) return;
    this.owner.dropping(this, reason);
    this.socket.destroy();
  }

  private release(): void {
    this.closed = true;
    this.ticker.cancel();
    this.unfinishedBudget.release(this.unfinished);
    this.owner.responseBytes.release(this.unsent);
    for (const finish of [...this.calls.values()]) finish(undefined);
    for (const listener of [...this.closeListeners]) listener();
    this.closeListeners.clear();
  }
}
