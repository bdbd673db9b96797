/**
 * Everything that Gantry needs from grpc-js and that is not its API: private members, and the wording of its errors.
 * package.json pins the release that this was written for. Servers and clients check the members before they use one,
 * so another release fails at the start, with a clear error, rather than in the middle of a call.
 */
import type { ClientHttp2Session, Http2Server, ServerHttp2Stream, ServerOptions } from "node:http2";
import type { Socket, TcpNetConnectOpts } from "node:net";
import { PassThrough } from "node:stream";
import { Client, credentials, Metadata, Server, type ServerInterceptingCallInterface } from "@grpc/grpc-js";
import { ServerDuplexStreamImpl, ServerWritableStreamImpl } from "@grpc/grpc-js/build/src/server-call.js";
import { BaseServerInterceptingCall } from "@grpc/grpc-js/build/src/server-interceptors.js";
import { type EncodedResponse, sizeOfParts } from "../model/encoding/wire.js";
import { GantryError } from "../model/errors.js";

/** How grpc-js words failures that its status codes do not tell apart. */
export const WORDING = {
  /** The call never had a connection. */
  neverLeft: /No connection established|Name resolution failed|Waiting for LB pick|waiting for name resolution/i,
  /** The connection was being closed gracefully. HTTP/2 guarantees that the call was not processed. */
  refused:
    /Stream refused by server|NGHTTP2_REFUSED_STREAM|Failed to start HTTP\/2 stream|Channel closed before call started/,
  unknownHost: /Name resolution failed/,
  /** All that a client learns from a server that wants TLS, or does not trust its certificate. */
  hungUp: /Failed to connect|ECONNRESET|EPIPE/,
  messageTooLarge: /larger than/,
  proxyBodyLimit: /Received HTTP status code 413/,
  /** Captures why the last attempt to connect failed. */
  lastError: /Last error: (.*?)(?:\. Resolution note:.*)?$/s,
} as const;

interface ServerInternals {
  commonServerOptions: ServerOptions;
  createHttp2Server(...parameters: unknown[]): Http2Server;
}

/** The call that grpc-js hands to the first interceptor. */
interface CallInternals {
  readonly stream: ServerHttp2Stream;
  readonly metadata: Metadata;
  decompressMessage(framed: Buffer, encoding: string): Buffer | Promise<Buffer>;
  /** grpc-js writes what this returns to `stream`. */
  serializeMessage(response: EncodedResponse): Buffer;
  maybeSendMetadata(): void;
}

interface Connector {
  /** Set from `createSession` until the server's settings have arrived. */
  readonly session: ClientHttp2Session | null;
  connect(...parameters: unknown[]): Promise<unknown>;
  tcpConnect(address: TcpNetConnectOpts): Promise<Socket>;
  createSession(...parameters: unknown[]): Promise<unknown>;
}

interface SubchannelPool {
  getOrCreateSubchannel(...parameters: unknown[]): { connector: Connector };
}

function requireMembers(name: string, owner: unknown, members: readonly string[]): void {
  const missing = members.find((member: string): boolean => !(member in Object(owner)));
  if (missing === undefined) return;
  throw new GantryError("INTERNAL", `The installed @grpc/grpc-js does not fit Gantry: it has no ${name}.${missing}.`, {
    hint: "Install the version that gantrymq's package.json names, and remove any override of it.",
  });
}

/** Builds one of each object that the functions below reach into. */
function checkServerInternals(server: Server): void {
  requireMembers("Server", server, ["commonServerOptions", "createHttp2Server"]);
  const call = new BaseServerInterceptingCall(new PassThrough() as never, {}, null, { path: "" } as never, {});
  requireMembers("BaseServerInterceptingCall", call, [
    "stream",
    "metadata",
    "decompressMessage",
    "serializeMessage",
    "maybeSendMetadata",
  ]);
  requireMembers("ServerWritableStream", new ServerWritableStreamImpl("", call, new Metadata(), undefined), ["call"]);
  requireMembers("ServerDuplexStream", new ServerDuplexStreamImpl("", call, new Metadata()), ["call"]);
}

/** Creates the HTTP/2 servers of `server` with further options, and shows each to `configure` before it is used. */
export function configureHttp2(server: Server, options: ServerOptions, configure: (http2: Http2Server) => void): void {
  checkServerInternals(server);
  const internals = server as unknown as ServerInternals;
  Object.assign(internals.commonServerOptions, options);
  const create = internals.createHttp2Server.bind(server);
  internals.createHttp2Server = (...parameters: unknown[]): Http2Server => {
    const http2 = create(...parameters);
    configure(http2);
    return http2;
  };
}

/** The call beneath a handler's stream. Undefined for a stream that does not come from grpc-js. */
export function interceptedCallOf(handlerStream: object): ServerInterceptingCallInterface | undefined {
  return (handlerStream as { call?: ServerInterceptingCallInterface }).call;
}

export function http2StreamOf(call: ServerInterceptingCallInterface): ServerHttp2Stream {
  return (call as unknown as CallInternals).stream;
}

export function metadataOf(call: ServerInterceptingCallInterface): Metadata {
  return (call as unknown as CallInternals).metadata;
}

/** `decompress` gets each request with its 5-byte prefix. Where it returns undefined, grpc-js does the work. */
export function overrideDecompression(
  call: ServerInterceptingCallInterface,
  decompress: (framed: Buffer, encoding: string) => Promise<Buffer> | undefined,
): void {
  const internals = call as unknown as CallInternals;
  const original = internals.decompressMessage.bind(call);
  internals.decompressMessage = (framed, encoding) => decompress(framed, encoding) ?? original(framed, encoding);
}

/** Copying a smaller response behind its prefix costs less than a write for each. */
const UNCOPIED_BYTES_MIN = 16 * 1024;

/** Lets a call send a response that is a list of buffers. They go to the socket as they are, where grpc-js would copy. */
export function acceptParts(call: ServerInterceptingCallInterface): void {
  const internals = call as unknown as CallInternals;
  const { stream } = internals;
  const serialize = internals.serializeMessage.bind(call);
  internals.serializeMessage = (response: EncodedResponse): Buffer => {
    if (Buffer.isBuffer(response) && response.length < UNCOPIED_BYTES_MIN) return serialize(response);
    const parts = Buffer.isBuffer(response) ? [response] : response;
    const prefix = Buffer.allocUnsafe(5);
    prefix[0] = 0;
    prefix.writeUInt32BE(sizeOfParts(response), 1);
    internals.maybeSendMetadata();
    stream.cork();
    process.nextTick((): void => stream.uncork());
    stream.write(prefix);
    for (let index = 0; index < parts.length - 1; index++) stream.write(parts[index]);
    return parts.at(-1)!;
  };
}

/** One attempt to connect to one IP address. */
export interface ConnectAttempt {
  /** Opens the TCP connection. */
  dial(address: TcpNetConnectOpts): Promise<Socket>;
  /** Rejects to fail the attempt, at whatever step it is. */
  readonly failure: Promise<never>;
  established(session: ClientHttp2Session): void;
  abandon(): void;
}

function poolOf(client: Client): SubchannelPool {
  const { internalChannel } = client.getChannel() as unknown as { internalChannel: { subchannelPool: SubchannelPool } };
  requireMembers("InternalChannel", internalChannel, ["subchannelPool"]);
  requireMembers("SubchannelPool", internalChannel.subchannelPool, ["getOrCreateSubchannel"]);
  return internalChannel.subchannelPool;
}

let clientChecked = false;

/** Builds a subchannel, which never connects. */
function checkClientInternals(): void {
  if (clientChecked) return;
  const options = { "grpc.use_local_subchannel_pool": 1, "grpc.enable_channelz": 0, "grpc.enable_http_proxy": 0 };
  const insecure = credentials.createInsecure();
  const client = new Client("ipv4:127.0.0.1:1", insecure, options);
  try {
    const address = { host: "127.0.0.1", port: 1 };
    const { connector } = poolOf(client).getOrCreateSubchannel({ path: "" }, address, options, insecure);
    requireMembers("Http2SubchannelConnector", connector, ["session", "connect", "tcpConnect", "createSession"]);
  } finally {
    client.close();
  }
  clientChecked = true;
}

/** Routes every attempt of `client` to connect through `begin`. The client must have a subchannel pool of its own. */
export function interceptConnects(client: Client, begin: () => ConnectAttempt): void {
  checkClientInternals();
  const pool = poolOf(client);
  const getSubchannel = pool.getOrCreateSubchannel.bind(pool);
  pool.getOrCreateSubchannel = (...parameters: unknown[]): { connector: Connector } => {
    const subchannel = getSubchannel(...parameters);
    if (!Object.hasOwn(subchannel.connector, "connect")) interceptConnector(subchannel.connector, begin);
    return subchannel;
  };
}

function interceptConnector(connector: Connector, begin: () => ConnectAttempt): void {
  const { connect, createSession } = connector;
  connector.connect = async (...parameters: unknown[]): Promise<unknown> => {
    const attempt = begin();
    // Each attempt runs on an object of its own, so the late end of one cannot disturb the next.
    const own = Object.create(connector) as Connector;
    let session: ClientHttp2Session | null = null;
    own.tcpConnect = (address: TcpNetConnectOpts): Promise<Socket> => attempt.dial(address);
    own.createSession = (...sessionParameters: unknown[]): Promise<unknown> => {
      const creating = createSession.apply(own, sessionParameters);
      session = own.session;
      return creating;
    };
    try {
      const transport = await Promise.race([connect.apply(own, parameters), attempt.failure]);
      attempt.established(session!);
      return transport;
    } catch (caught) {
      attempt.abandon();
      throw caught;
    }
  };
}
