/**
 * The servers that a client knows, with its channel to each and which of them answer. `bootstrap` are those that the
 * user gave.
 */
import type { DescMessage, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { Health } from "../../../gen/grpc/health/v1/health_pb.js";
import { GantryError, withOutcome } from "../../common/model/errors.js";
import type { NameServerAnswer } from "../../common/rpc/client/route-cache.js";
import { type Channel, type ChannelOptions, openChannel } from "../../common/rpc/client/channel.js";
import { BULK_BYTES } from "../../common/rpc/transport.js";
import { closedError, isTransient } from "./failures.js";
import { deferred, within } from "../waiting.js";

/** For one server's answer about routes: short where another could be asked instead. */
const LOOKUP_TIMEOUT_MS = { alone: 5000, oneOfMany: 1500 };
/** After this long without an answer, the next server is asked as well. */
const HEDGE_MS = 400;
const PROBE_TIMEOUT_MS = 1000;
/** Two, because one probe can time out while the client's own event loop is blocked. */
const PROBES = 2;

export interface ServersOwner {
  /** The brokers that may be used beside the addresses given. */
  discovered(): readonly string[];
  /** The name server reports the broker at `address` as down. */
  isDown(address: string): boolean;
  /** Returns the error as the user should see it. */
  noteFailure(channel: Channel, error: GantryError): GantryError;
  /** A server has come under suspicion, or has been found silent. */
  changed(): void;
}

export class Servers {
  /** The address for calls that any server can take. It changes to the next server when this one fails. */
  entry: string;
  readonly answered: Set<string> = new Set();
  private readonly channels: Map<string, Channel> = new Map();
  private readonly probing: Set<string> = new Set();
  private readonly silent: Set<string> = new Set();
  private closed: boolean = false;

  constructor(
    private readonly bootstrap: readonly string[],
    private readonly credentials: ChannelOptions,
    private readonly owner: ServersOwner,
  ) {
    this.entry = bootstrap[0]!;
  }

  /** Brokers answer for the name server too, so a client that was given one address outlives that server. */
  all(): string[] {
    return [...new Set([...this.bootstrap, ...this.owner.discovered()])];
  }

  channelTo(address: string): Channel {
    if (this.closed) throw closedError("client");
    let channel = this.channels.get(address);
    if (!channel) {
      channel = openChannel(address, this.credentials);
      this.channels.set(address, channel);
    }
    return channel;
  }

  noteAnswer(address: string): void {
    this.answered.add(address);
    this.silent.delete(address);
  }

  isSuspect(address: string): boolean {
    return this.probing.has(address) || this.silent.has(address) || this.owner.isDown(address);
  }

  /** The server answers nothing, and calls now go to another. */
  isAbandoned(address: string): boolean {
    return this.silent.has(address) && address !== this.entry;
  }

  /** Moves the entry on, if it is at `address`. */
  leave(address: string): void {
    if (address !== this.entry) return;
    const all = this.all();
    const next = all.indexOf(address) + 1;
    const inTurn = [...all.slice(next), ...all.slice(0, next)];
    this.entry = inTurn.find((each: string): boolean => each !== address && !this.isSuspect(each)) ?? inTurn[0]!;
  }

  /** Probes a slow server. A frozen server keeps its connections open, so only a probe tells it from a busy one. */
  suspect(address: string): void {
    if (this.closed || this.probing.has(address) || this.all().length === 1) return;
    this.probing.add(address);
    this.owner.changed();
    void this.answersProbe(this.channelTo(address)).then((answers: boolean): void => {
      this.probing.delete(address);
      if (this.closed) return;
      if (answers) return void this.silent.delete(address);
      this.silent.add(address);
      this.leave(address);
      this.owner.changed();
    });
  }

  /** Asks each server once at most. The first answer wins; a refusal waits for those that were asked before it. */
  async lookUp<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
  ): Promise<NameServerAnswer<MessageShape<Output>>> {
    const others = this.all().filter((address: string): boolean => address !== this.entry);
    others.sort((a: string, b: string): number => Number(this.isSuspect(a)) - Number(this.isSuspect(b)));
    const timeoutMs = others.length > 0 ? LOOKUP_TIMEOUT_MS.oneOfMany : LOOKUP_TIMEOUT_MS.alone;
    const won = deferred();
    const tries: Promise<GantryError | undefined>[] = [];
    let answer: NameServerAnswer<MessageShape<Output>> | undefined;
    let refusal: GantryError | undefined;
    const ask = async (channel: Channel): Promise<GantryError | undefined> => {
      try {
        const value = await channel.unary(method, request, { timeoutMs });
        this.noteAnswer(channel.address);
        answer ??= { value, dialled: channel.address };
        return void won.resolve();
      } catch (caught) {
        const error = this.owner.noteFailure(channel, withOutcome(GantryError.from(caught), false));
        if (!isTransient(error)) refusal ??= error;
        return error;
      }
    };
    for (const address of [this.entry, ...others]) {
      tries.push(ask(this.channelTo(address)));
      if (!(await within(Promise.race([tries.at(-1), won.promise]), HEDGE_MS))) this.suspect(address);
      if (answer ?? refusal) break;
    }
    const errors = await Promise.race([won.promise, Promise.all(tries)]);
    if (!answer) throw refusal ?? errors![0]!;
    this.entry = answer.dialled;
    return answer;
  }

  close(): void {
    this.closed = true;
    for (const channel of this.channels.values()) channel.close();
  }

  private async answersProbe(channel: Channel): Promise<boolean> {
    for (let probe = 0; probe < PROBES; probe++) {
      const bytesBefore = channel.transferredBytes;
      try {
        await channel.unary(Health.method.check, {}, { timeoutMs: PROBE_TIMEOUT_MS });
        return true;
      } catch (caught) {
        if (!isTransient(GantryError.from(caught))) return true;
        // On a slow link the probe queues behind data, which a frozen server would neither send nor take.
        if (channel.transferredBytes - bytesBefore >= BULK_BYTES) return true;
      }
    }
    return false;
  }
}
