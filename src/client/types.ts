import type { Access, TlsOptions } from "./admin/types-access.js";
import type { Admin } from "./admin/types-admin.js";
import type {
  BatchHandler,
  ConsumeBatchesOptions,
  ConsumeOptions,
  Consumer,
  Handler,
  MessageStream,
  ReadOptions,
} from "./consumer/types.js";
import type { CallOptions, CloseOptions, Message, OutgoingMessage } from "./messages/types.js";
import type { CheckAnswer, Producer, ProducerOptions } from "./producer/types.js";

export type * from "./admin/types-access.js";
export type * from "./admin/types-admin.js";
export type * from "./admin/types-cluster.js";
export type * from "./admin/types-diagnosis.js";
export type * from "./admin/types-listings.js";
export type * from "./consumer/types.js";
export type * from "./messages/types.js";
export type * from "./producer/types.js";

/** Settings of a client. */
export interface ConnectOptions {
  /** Goes straight to each shard's leader (default). Set `false` behind a load balancer, to use only the addresses given. */
  direct?: boolean;
  /** Sent with every call, as a bearer token. */
  token?: string;
  /** Connects with TLS. `true` trusts the authorities that Node does. Default false. */
  tls?: boolean | TlsOptions;
  /** Sends the token beyond loopback without TLS, for a network that is itself encrypted. Default false. */
  allowPlaintext?: boolean;
  /** How long a call keeps trying, through restarts and failovers, unless it names its own time. Default 30 s. */
  timeoutMs?: number;
  /**
   * How long any call keeps trying an address that has never answered this client; 0 fails at the first refusal. By
   * default admin calls and reads give up after 2 s, while sends and consumers wait for `timeoutMs`.
   */
  connectTimeoutMs?: number;
}

/** A connection to a server or a cluster. Keep one for the life of the process. */
export interface Client {
  /** Manages topics and groups. */
  readonly admin: Admin;
  /** Manages principals, their rules and their credentials. */
  readonly access: Access;
  /** Makes a producer. */
  // Without the const parameter, TypeScript widens the result of `async () => "commit"` to a string and refuses it.
  producer<const Answer extends CheckAnswer>(options?: ProducerOptions<Answer>): Producer;
  /** Runs `handler` for each message of a group. */
  consume(options: ConsumeOptions, handler: Handler): Consumer;
  /** Runs `handler` for batches of a group's messages. */
  consumeBatches(options: ConsumeBatchesOptions, handler: BatchHandler): Consumer;
  /** A group's messages for a `for await` loop, each to be acknowledged by hand. */
  messages(options: ConsumeOptions): MessageStream;
  /**
   * Stores a message, and resolves with the first `reply` to it, through restarts and failovers. After `timeoutMs` it
   * rejects with `TIMEOUT`. An error with a `storedId` says that the request is stored, and may still be processed.
   */
  request(topic: string, message: OutgoingMessage, options?: CallOptions): Promise<Message>;
  /** Answers a request outside its handler. With `duplicate`, it had a reply already, and this one was dropped. */
  reply(
    request: Pick<Message, "topic" | "id">,
    message: OutgoingMessage,
    options?: CallOptions,
  ): Promise<{ duplicate: boolean }>;
  /** A topic's messages, each queue in offset order, with no group and no state. */
  read(options: ReadOptions): AsyncIterableIterator<Message>;
  /** Closes its consumers, then settles pending sends, within one deadline. The process can then exit. */
  close(options?: CloseOptions): Promise<void>;
}
