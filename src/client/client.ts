import { DEFAULTS } from "../common/model/limits.js";
import { formatAddress, parseAddress } from "../common/rpc/address.js";
import { GantryAccess } from "./admin/access.js";
import { GantryAdmin } from "./admin/admin.js";
import { checkFields, flag, named, oneOrMore, type Rules, text, waitMs } from "../common/model/check.js";
import { closeTimeoutMs, SECURITY_RULES } from "./options.js";
import { Connection } from "./connection/connection.js";
import { closedError } from "./connection/failures.js";
import { watchEnd } from "./consumer/consumer-end.js";
import { consume, consumeBatches } from "./consumer/handler-consumer.js";
import { messageStream } from "./consumer/message-stream.js";
import { replyToProto, sendReply } from "./consumer/replies.js";
import { GantryProducer } from "./producer/producer.js";
import { request } from "./producer/request.js";
import { read } from "./reader/read.js";
import type * as sdk from "./types.js";

/** Consumers may use up the deadline of `close`, and what their handlers sent still gets this long. */
const SEND_MS_MIN = 1000;

const RULES: Rules<sdk.ConnectOptions> = {
  direct: flag,
  ...SECURITY_RULES,
  timeoutMs: waitMs,
  connectTimeoutMs: waitMs,
};

class GantryClient implements sdk.Client {
  readonly admin: sdk.Admin;
  readonly access: sdk.Access;
  private readonly producers: Set<sdk.Producer> = new Set();
  private readonly consumers: Set<sdk.Consumer> = new Set();
  private closing: boolean = false;

  constructor(private readonly connection: Connection) {
    this.admin = new GantryAdmin(connection);
    this.access = new GantryAccess(connection);
  }

  producer(options: sdk.ProducerOptions = {}): sdk.Producer {
    if (this.connection.closed) throw closedError("client");
    return new GantryProducer(this.connection, options, this.producers);
  }

  consume(options: sdk.ConsumeOptions, handler: sdk.Handler): sdk.Consumer {
    return this.track(() => consume(this.connection, options, handler));
  }

  consumeBatches(options: sdk.ConsumeBatchesOptions, handler: sdk.BatchHandler): sdk.Consumer {
    return this.track(() => consumeBatches(this.connection, options, handler));
  }

  messages(options: sdk.ConsumeOptions): sdk.MessageStream {
    return this.track(() => messageStream(this.connection, options));
  }

  request(topic: string, message: sdk.OutgoingMessage, options?: sdk.CallOptions): Promise<sdk.Message> {
    return request(this.connection, topic, message, options);
  }

  async reply(
    to: Pick<sdk.Message, "topic" | "id">,
    message: sdk.OutgoingMessage,
    options?: sdk.CallOptions,
  ): Promise<{ duplicate: boolean }> {
    named("topic")(to?.topic, "The request's topic");
    text(to.id, "The request's id");
    return sendReply(this.connection, to, replyToProto(message), options);
  }

  read(options: sdk.ReadOptions): AsyncIterableIterator<sdk.Message> {
    if (this.connection.closed) throw closedError("client");
    return read(this.connection, options);
  }

  async close(options: sdk.CloseOptions = {}): Promise<void> {
    const timeoutMs = closeTimeoutMs(options);
    const deadlineMs = performance.now() + timeoutMs;
    this.closing = true;
    // Consumers go first, since their handlers may still send.
    await Promise.all([...this.consumers].map((consumer: sdk.Consumer) => consumer.close({ timeoutMs })));
    do {
      const leftMs = Math.max(Math.min(timeoutMs, SEND_MS_MIN), deadlineMs - performance.now());
      await Promise.all([...this.producers].map((producer: sdk.Producer) => producer.close({ timeoutMs: leftMs })));
    } while (this.producers.size > 0 && performance.now() < deadlineMs);
    this.connection.close();
    await Promise.all([...this.producers].map((producer: sdk.Producer) => producer.close({ timeoutMs: 0 })));
  }

  private track<Made extends sdk.Consumer>(make: () => Made): Made {
    if (this.closing) throw closedError("client");
    const consumer = make();
    const forget = (): boolean => this.consumers.delete(consumer);
    this.consumers.add(consumer);
    consumer.closed.then(forget, forget);
    return watchEnd(consumer, this.connection);
  }
}

/**
 * Makes a client for the server or cluster at `address`: `HOST:PORT`, or several, as an array or joined by commas. It
 * returns at once, connects on first use, and reconnects by itself.
 */
export function connect(
  address: string | readonly string[] = DEFAULTS.address,
  options: sdk.ConnectOptions = {},
): sdk.Client {
  oneOrMore(text)(address, "The address");
  checkFields("the options of connect", options, RULES);
  const addresses = [address].flat().flatMap((each: string): string[] => each.split(","));
  const bootstrap = addresses.map((each: string): string => formatAddress(parseAddress(each.trim())));
  return new GantryClient(new Connection([...new Set(bootstrap)], { ...options }));
}
