// Links as TCP gives them: in order and once, but late, stalled, silent or reset. Every message is really encoded.
import type { DescMessage, DescMethod } from "@bufbuild/protobuf";
import { GantryError } from "../../../src/common/model/errors.js";
import type { Acceptor, Link, LinkListener, Network } from "../../../src/common/model/cluster/network.js";
import { PEER_MESSAGE_BYTES_MAX } from "../../../src/common/model/cluster/sizes.js";
import { decode, encode } from "../../../src/common/rpc/codec.js";
import type { Process, World } from "./world.js";

export interface Host {
  /** Also its address. */
  readonly name: string;
  readonly process: Process | undefined;
  /** A host with power and no process refuses connections. One without is silent. */
  readonly powered: boolean;
  acceptor(method: string): Acceptor<DescMessage, DescMessage> | undefined;
}

export interface Packet {
  readonly from: string;
  readonly to: string;
  /** "session", "follow" or "repair". */
  readonly method: string;
  /** The case of the message's `step`, or "close". */
  readonly step: string | undefined;
  readonly content: Buffer | GantryError;
}

const broken = (reason: string) => new GantryError("UNAVAILABLE", reason, { retryable: true });

/** One end of a link. */
class End implements Link<DescMessage> {
  peer!: End;
  process: Process | undefined;
  listener: LinkListener<DescMessage> | undefined;
  closed = false;
  /** Nothing reaches it any more. */
  deaf = false;
  private readonly inbox: Packet[] = [];
  private lastArrivalMs = 0;
  private overdue = 0;
  /** A link belongs to the process that its first packet found, if it found one. */
  private dialled = false;

  constructor(
    private readonly network: SimulatedNetwork,
    readonly host: Host,
    readonly method: DescMethod,
    readonly dials: boolean,
  ) {}

  send(message: object): void {
    if (this.closed) return;
    const bytes = encode(this.dials ? this.method.input : this.method.output, message);
    this.post((message as { step?: { case: string } }).step?.case, bytes);
  }

  close(error?: GantryError): void {
    if (this.closed) return;
    this.forget();
    if (error) this.network.refused(error);
    this.post("close", (!this.dials && error) || broken("The other node closed the link."));
  }

  forget(): void {
    this.closed = true;
    this.network.ends.delete(this);
  }

  /** It hears that the connection broke, and nothing of what was on its way. */
  reset(): void {
    this.deaf = true;
    this.process?.schedule(this.network.delayMs(), () => this.fail(broken("The connection was reset.")));
  }

  /** Takes up what a stall has kept back. */
  resume(): void {
    for (; this.overdue > 0; this.overdue--) this.network.world.after(this.network.delayMs(), () => this.arrive());
  }

  private post(step: string | undefined, content: Packet["content"]): void {
    const { peer, network } = this;
    const { world } = network;
    peer.inbox.push({ from: this.host.name, to: peer.host.name, method: this.method.localName, step, content });
    peer.lastArrivalMs = Math.max(peer.lastArrivalMs, world.nowMs + network.delayMs());
    world.after(peer.lastArrivalMs - world.nowMs, () => peer.arrive());
  }

  private arrive(): void {
    if (this.closed || this.deaf) return;
    if (this.network.stalls(this.inbox[0]!)) return void this.overdue++;
    if (!this.dialled) this.process ??= this.host.process;
    this.dialled = true;
    if (!this.process?.alive) return void (this.host.powered && this.peer.reset());
    if (this.process.frozen) return void this.process.schedule(0, () => this.arrive());
    const packet = this.inbox.shift()!;
    this.network.onDelivery(packet);
    this.take(packet);
  }

  private take({ content }: Packet): void {
    if (content instanceof GantryError) return this.fail(content);
    this.network.world.mix(content.length);
    if (content.length > PEER_MESSAGE_BYTES_MAX) {
      // gRPC ends the call, and the same bytes would be sent again for ever.
      const error = new GantryError("INTERNAL", `A peer message of ${content.length} bytes is over the limit.`);
      this.close(error);
      return this.listener?.closed(error);
    }
    try {
      this.listener ??= this.host.acceptor(this.method.localName)?.(this);
      if (!this.listener) throw broken("It is starting.");
      this.listener.message(decode(this.dials ? this.method.output : this.method.input, content));
    } catch (caught) {
      if (this.closed) return this.network.refused(GantryError.from(caught));
      this.close(GantryError.from(caught));
      this.listener?.closed(GantryError.from(caught));
    }
  }

  private fail(error: GantryError): void {
    if (this.closed) return;
    this.forget();
    this.listener?.closed(error);
  }
}

export class SimulatedNetwork {
  typicalDelayMs = 0.5;
  readonly hosts = new Map<string, Host>();
  readonly ends = new Set<End>();
  onDelivery: (packet: Packet) => void = () => undefined;
  /** Hears of each error that a link is closed with. */
  refused: (error: GantryError) => void = () => undefined;
  private readonly rules = new Set<(packet: Packet) => boolean>();

  constructor(readonly world: World) {}

  delayMs(): number {
    return this.world.latency(this.typicalDelayMs);
  }

  /** The network as one process sees it. */
  from(host: Host, process: Process): Network {
    const dial = (address: string, method: DescMethod, listener: LinkListener<DescMessage>) => {
      const near = new End(this, host, method, true);
      const far = new End(this, this.hosts.get(address)!, method, false);
      Object.assign(near, { peer: far, process, listener });
      far.peer = near;
      this.ends.add(near).add(far);
      return near;
    };
    return { dial } as Network;
  }

  /** Matching packets, and those behind them, wait until the returned function is called. */
  stall(rule: (packet: Packet) => boolean): () => void {
    this.rules.add(rule);
    return () => {
      this.rules.delete(rule);
      for (const end of this.ends) end.resume();
    };
  }

  /** Parts `host` from `others`, or from everyone, both ways. */
  isolate(host: string, others?: readonly string[]): () => void {
    const parts = (one: string, other: string) => one === host && (others?.includes(other) ?? true);
    return this.stall(({ from, to }) => parts(from, to) || parts(to, from));
  }

  /** Ends every stall. */
  heal(): void {
    this.rules.clear();
    for (const end of this.ends) end.resume();
  }

  stalls(packet: Packet): boolean {
    for (const rule of this.rules) if (rule(packet)) return true;
    return false;
  }

  /** Resets one link, or makes it lose all that is sent one way or both. */
  breakLink(how: "reset" | "one way" | "both ways"): void {
    if (this.ends.size === 0) return;
    const end = this.world.pick([...this.ends]);
    for (const one of how === "one way" ? [end] : [end, end.peer]) {
      if (how === "reset") one.reset();
      else one.deaf = true;
    }
  }

  /** The kernel closes a dead process's links. After a power cut nobody is told. */
  terminate(process: Process, tellsPeers: boolean): void {
    for (const end of this.ends) {
      if (end.process !== process) continue;
      if (tellsPeers) end.close();
      else this.ends.delete(end);
    }
  }
}
