import type { DescMethod, Message, MessageInitShape } from "@bufbuild/protobuf";
import type { GenMessage } from "@bufbuild/protobuf/codegenv2";
import type { TlsOptions } from "../admin/types-access.js";

/** Settings of a service's client. */
export interface ServiceClientOptions {
  /** Sent with every call, as a bearer token. */
  token?: string | undefined;
  /** Connects with TLS. `true` trusts the authorities that Node does. Default false. */
  tls?: boolean | TlsOptions | undefined;
  /** Sends the token beyond loopback without TLS, for a network that is itself encrypted. Default false. */
  allowPlaintext?: boolean | undefined;
  /** The deadline of each unary call that names none. Default 30 s. */
  timeoutMs?: number | undefined;
}

/** Settings of one call. */
export interface ServiceCallOptions {
  /** Cancels the call, which then fails with CANCELLED. */
  signal?: AbortSignal | undefined;
  /** The deadline of the whole call, which then fails with TIMEOUT. A stream has none by default. */
  timeoutMs?: number | undefined;
  /** Waits for a connection. By default a call fails at once with UNAVAILABLE while the server cannot be reached. */
  waitForReady?: boolean | undefined;
}

/** What the client needs of a generated service. The full type, `DescService`, differs between protobuf-es's versions. */
export interface GeneratedService {
  readonly kind: "service";
  readonly method: Record<string, { input: unknown; output: unknown; methodKind: DescMethod["methodKind"] }>;
}

type Member<Owner, Name extends string> = (Owner & Record<string, unknown>)[Name];

/** Where a generated schema keeps the type of its message. The first versions of protobuf-es 2 have a protected member. */
type Brand<Schema> = Schema extends { $codegenv2: infer Found } | { $codegenv1: infer Found } ? Found : Schema;
type Shape<Schema> = Extract<Member<Brand<Schema>, "a">, Message>;
type Init<Schema> = MessageInitShape<GenMessage<Shape<Schema>>>;
type Inits<Schema> = AsyncIterable<Init<Schema>> | Iterable<Init<Schema>>;

interface Signatures<Input, Output> {
  unary: (request: Init<Input>, options?: ServiceCallOptions) => Promise<Shape<Output>>;
  server_streaming: (request: Init<Input>, options?: ServiceCallOptions) => AsyncIterableIterator<Shape<Output>>;
  client_streaming: (requests: Inits<Input>, options?: ServiceCallOptions) => Promise<Shape<Output>>;
  bidi_streaming: (requests: Inits<Input>, options?: ServiceCallOptions) => AsyncIterableIterator<Shape<Output>>;
}

/** A function for each method of the service, and `close`, which fails the open calls with CLOSED. */
export type ServiceClient<Service extends GeneratedService> = {
  readonly [Name in keyof Service["method"]]: Signatures<
    Service["method"][Name]["input"],
    Service["method"][Name]["output"]
  >[Service["method"][Name]["methodKind"]];
} & { close(): void };
