/**
 * The few calls of etcd's gRPC API that Gantry uses. Each call is tried at one member after another until its time is
 * up. If any try may have reached etcd, the call's error says that its outcome is unknown.
 */
import { setTimeout as sleep } from "node:timers/promises";
import type { DescMessage, DescMethod, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { Client, type ClientDuplexStream, Metadata, status } from "@grpc/grpc-js";
import {
  Auth,
  KV,
  Lease,
  type LeaseState,
  type RangeRequestSchema,
  type RangeResponse,
  type TxnResponse,
  Watch,
} from "../../../../gen/etcd/etcd_pb.js";
import { GantryError } from "../../../common/model/errors.js";
import { parseAddress } from "../../../common/rpc/address.js";
import { type ClientTls, transportSecurity } from "../../../common/rpc/client/client-tls.js";
import { decode, encode, methodPath, sameBytes } from "../../../common/rpc/codec.js";
import { Dialer } from "../../../common/rpc/client/dialer.js";
import { CLIENT_OPTIONS } from "../../../common/rpc/transport.js";
import { type EtcdFailure, isStaleToken, mayHaveArrived, refusalOf, unanswered } from "./etcd-errors.js";
import type { Etcd, KeyRange, EtcdTransaction, WatchListener } from "./etcd.js";

export interface EtcdAccess {
  /** HOST:PORT of each member. */
  readonly endpoints: readonly string[];
  readonly tls?: ClientTls | undefined;
  readonly login?: { user: string; password: string } | undefined;
}

/** How long one member is given, and how long all of them are. */
interface Timeouts {
  readonly tryMs: number;
  readonly totalMs: number;
}

const USUAL: Timeouts = { tryMs: 2000, totalMs: 7000 };
/** A lease has to survive a frozen member. */
const BRIEF: Timeouts = { tryMs: 1000, totalMs: 2000 };
/** etcd checks a password slowly, on purpose. */
const LOGIN_MS = 4000;
const RETRY_DELAY_MS = 100;
const RESPONSE_BYTES_MAX = 256 * 1024 * 1024;

type Method<Input extends DescMessage, Output extends DescMessage> = DescMethod & { input: Input; output: Output };

/** The connection to one member. */
interface MemberConnection {
  readonly dialer: Dialer;
  readonly client: Client;
  readonly calls: Set<ClientDuplexStream<Buffer, Buffer>>;
}

export class EtcdClient implements Etcd {
  private member: MemberConnection | undefined;
  private nextEndpoint: number = 0;
  private token: string | undefined;
  private loggingIn: Promise<string> | undefined;
  private closed: boolean = false;

  constructor(private readonly access: EtcdAccess) {}

  range(request: MessageInitShape<typeof RangeRequestSchema>): Promise<RangeResponse> {
    return this.call(KV.method.range, request, USUAL);
  }

  transact(request: EtcdTransaction): Promise<TxnResponse> {
    return this.call(KV.method.txn, request, USUAL);
  }

  grant(seconds: number): Promise<LeaseState> {
    return this.call(Lease.method.leaseGrant, { seconds: BigInt(seconds) }, USUAL);
  }

  renew(id: bigint): Promise<LeaseState> {
    return this.call(Lease.method.leaseKeepAlive, { id }, BRIEF);
  }

  async revoke(id: bigint): Promise<void> {
    await this.call(Lease.method.leaseRevoke, { id }, BRIEF);
  }

  /** A watch on a frozen member does not end by itself. It ends when the next call to that member fails. */
  watch(range: KeyRange, startRevision: bigint, listener: WatchListener): () => void {
    const method = Watch.method.watch;
    const call = this.open(this.connect(), method, Infinity);
    let wanted = true;
    call.on("data", (bytes: Buffer): void => {
      const { canceled, events } = decode(method.output, bytes);
      if (canceled) call.cancel();
      else if (wanted && events.length > 0) listener.changed();
    });
    call.on("status", (): void => void (wanted && listener.ended()));
    call.write(encode(method.input, { create: { ...range, startRevision } }));
    return (): void => {
      wanted = false;
      call.cancel();
    };
  }

  close(): void {
    this.closed = true;
    this.leave(this.member);
  }

  private async call<Input extends DescMessage, Output extends DescMessage>(
    method: Method<Input, Output>,
    request: MessageInitShape<Input>,
    { tryMs, totalMs }: Timeouts,
  ): Promise<MessageShape<Output>> {
    const { endpoints, login } = this.access;
    const bytes = encode(method.input, request);
    const giveUpMs = performance.now() + totalMs;
    let outcomeUnknown = false;
    for (let tries = 1; !this.closed; tries++) {
      const member = this.connect();
      let token: string | undefined;
      try {
        token = this.token ??= login ? await (this.loggingIn ??= this.logIn(member, login)) : "";
        return decode(method.output, await this.ask(member, method, bytes, tryMs));
      } catch (caught) {
        if (caught instanceof GantryError) throw caught;
        const failure = caught as EtcdFailure;
        const hasTime = performance.now() < giveUpMs;
        if (login && token !== undefined && hasTime && (isStaleToken(failure) || isTokenWanted(failure, token))) {
          if (this.token === token) this.token = undefined;
          continue;
        }
        const refusal = refusalOf(failure);
        if (refusal && !outcomeUnknown) throw refusal;
        outcomeUnknown ||= token !== undefined && mayHaveArrived(failure);
        this.leave(member);
        if (refusal || !hasTime) throw unanswered(endpoints, failure, outcomeUnknown);
        if (tries % endpoints.length === 0) await sleep(RETRY_DELAY_MS);
      }
    }
    throw new GantryError("UNAVAILABLE", "The name server has stopped.", { retryable: true, outcomeUnknown });
  }

  /** Empty while etcd's authentication is off, so that name servers can be given their user before it is turned on. */
  private async logIn(member: MemberConnection, login: NonNullable<EtcdAccess["login"]>): Promise<string> {
    const method = Auth.method.authenticate;
    try {
      return decode(method.output, await this.ask(member, method, encode(method.input, login), LOGIN_MS)).token;
    } catch (caught) {
      if (/authentication is not enabled/.test((caught as EtcdFailure).details)) return "";
      throw caught;
    } finally {
      this.loggingIn = undefined;
    }
  }

  /** One request and its response. On the wire, a unary call is such a stream too. Rejects with an EtcdFailure. */
  private ask(member: MemberConnection, method: DescMethod, request: Buffer, timeoutMs: number): Promise<Buffer> {
    return new Promise((resolve: (response: Buffer) => void, reject: (failure: Error & EtcdFailure) => void): void => {
      const fail = (details: string): void =>
        reject(Object.assign(new Error(details), { code: status.UNAVAILABLE, details }));
      if (member !== this.member) return fail("No connection established");
      const call = this.open(member, method, Date.now() + timeoutMs);
      call.once("data", resolve).once("error", reject);
      call.once("end", (): void => void setImmediate(fail, "The call ended with no answer"));
      call.end(request);
    });
  }

  private open(
    { client, calls }: MemberConnection,
    method: DescMethod,
    deadline: number,
  ): ClientDuplexStream<Buffer, Buffer> {
    const metadata = new Metadata();
    // Without this, a member that has lost its quorum keeps calls and watches waiting.
    metadata.set("hasleader", "true");
    if (this.token) metadata.set("token", this.token);
    const call = client.makeBidiStreamRequest(methodPath(method), sameBytes, sameBytes, metadata, { deadline });
    calls.add(call);
    return call.on("error", (): void => undefined).on("status", (): void => void calls.delete(call));
  }

  private connect(): MemberConnection {
    if (this.member) return this.member;
    const { endpoints, tls } = this.access;
    const address = endpoints[this.nextEndpoint++ % endpoints.length]!;
    const [credentials, securityOptions] = transportSecurity(parseAddress(address).host, tls);
    const options = { ...CLIENT_OPTIONS, ...securityOptions, "grpc.max_receive_message_length": RESPONSE_BYTES_MAX };
    const calls: MemberConnection["calls"] = new Set();
    const dialer = new Dialer((): boolean => calls.size > 0);
    return (this.member = { client: dialer.adopt(new Client(`dns:${address}`, credentials, options)), dialer, calls });
  }

  private leave(member: MemberConnection | undefined): void {
    if (!member || member !== this.member) return;
    this.member = undefined;
    for (const call of member.calls) call.cancel();
    member.client.close();
    member.dialer.close();
  }
}

/** etcd's authentication has been turned on since the last login. */
function isTokenWanted({ details }: EtcdFailure, token: string): boolean {
  return token === "" && /user name is empty/.test(details);
}
