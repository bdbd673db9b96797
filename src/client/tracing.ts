/** OpenTelemetry spans. Its conventions for messaging may still change, so their names stand only here. */
import { createRequire } from "node:module";
import type * as OpenTelemetry from "@opentelemetry/api";
import { GantryError } from "../common/model/errors.js";
import { parseMessageId } from "../common/model/ids.js";
import { LIMITS } from "../common/model/limits.js";
import { parseAddress } from "../common/rpc/address.js";
import { isRecord } from "../common/model/check.js";
import { asError } from "./connection/failures.js";
import type { Delivery, OutgoingMessage, Receipt } from "./types.js";

type Api = typeof OpenTelemetry;
type Properties = Readonly<Record<string, string>>;

/** Where OpenTelemetry keeps what an application has registered. */
const REGISTRY = Symbol.for("opentelemetry.js.api.1");

/** OpenTelemetry's SDK keeps no more links of a span, by default. */
export const LINKS_MAX = 128;

/** Where messages are consumed from. */
export interface Source {
  readonly topic: string;
  readonly group: string;
  /** The broker's HOST:PORT. */
  readonly address: string;
}

/** The context goes along only where it fits: tracing must not make a send fail. */
function withContext(message: OutgoingMessage, carrier: Properties): OutgoingMessage {
  const properties = { ...carrier, ...message.properties };
  const texts = Object.entries(properties).flat();
  if (texts.length > 2 * LIMITS.properties || texts.some((text: unknown): boolean => typeof text !== "string")) {
    return message;
  }
  return Buffer.byteLength(texts.join("")) > LIMITS.propertyBytes ? message : { ...message, properties };
}

/** Any other is about to be refused. */
function isTraceable(message: OutgoingMessage): boolean {
  return isRecord(message as unknown) && isRecord(message.properties ?? {});
}

/** A request is not told its queue. */
type Place = Pick<Receipt, "id"> & Partial<Pick<Receipt, "queue">>;

function placeOf({ id, queue }: Place): OpenTelemetry.Attributes {
  return { "messaging.message.id": id, "messaging.destination.partition.id": queue?.toString() };
}

function serverAt(address: string): OpenTelemetry.Attributes {
  const { host, port } = parseAddress(address);
  return { "server.address": host, "server.port": port };
}

function sourceOf({ group, address }: Source): OpenTelemetry.Attributes {
  return { "messaging.consumer.group.name": group, ...serverAt(address) };
}

class Tracing {
  constructor(private readonly api: Api) {}

  /** Which broker takes a message is known only from its receipt. Until then, `addressOf` is asked without a shard. */
  send<Sent extends Place>(
    topic: string,
    message: OutgoingMessage,
    addressOf: (shard?: number) => string,
    send: (traced: OutgoingMessage) => Promise<Sent>,
  ): Promise<Sent> {
    if (!isTraceable(message)) return send(message);
    const { span, traced } = this.startSend(topic, [message], serverAt(addressOf()));
    return this.endAfter(span, async (): Promise<Sent> => {
      const receipt = await send(traced[0]!);
      span.setAttributes({ ...placeOf(receipt), ...serverAt(addressOf(parseMessageId(receipt.id)?.shard)) });
      return receipt;
    });
  }

  /** One span covers the whole batch. */
  sendBatch(
    topic: string,
    messages: readonly OutgoingMessage[],
    address: string,
    send: (traced: readonly OutgoingMessage[]) => Promise<Receipt[]>,
  ): Promise<Receipt[]> {
    if (!Array.isArray(messages as unknown) || !Array.from(messages).every(isTraceable)) return send(messages);
    const attributes = { ...serverAt(address), "messaging.batch.message_count": messages.length };
    const { span, traced } = this.startSend(topic, messages, attributes);
    return this.endAfter(span, (): Promise<Receipt[]> => send(traced));
  }

  /** An emitted message has no call of its own, so it goes on in the span that processes its source. */
  withActiveContext(message: OutgoingMessage): OutgoingMessage {
    const carrier: Record<string, string> = {};
    this.api.propagation.inject(this.api.context.active(), carrier);
    return isTraceable(message) ? withContext(message, carrier) : message;
  }

  /** A lone message's span is a child of its send. A batch has many senders, and only links to them. */
  process(source: Source, messages: readonly Delivery[], handle: () => unknown): Promise<unknown> {
    const { context, propagation, ROOT_CONTEXT, SpanKind, trace } = this.api;
    const first = messages[0]!;
    const isLone = messages.length === 1;
    const parent = isLone ? propagation.extract(ROOT_CONTEXT, first.properties) : ROOT_CONTEXT;
    const span = this.start("process", first.topic, parent, {
      kind: SpanKind.CONSUMER,
      links: this.linksTo(messages.map(({ properties }: Delivery): Properties => properties)),
      attributes: {
        ...sourceOf(source),
        ...(isLone
          ? { ...placeOf(first), "messaging.gantry.message.attempt": first.attempt }
          : { "messaging.batch.message_count": messages.length }),
      },
    });
    return this.endAfter(span, (): unknown => context.with(trace.setSpan(parent, span), handle));
  }

  /**
   * A span for one settlement of `count` messages, which may belong to many traces. It links to those in `linked`.
   * `call` makes the settlement, and returns its failure instead of throwing it.
   */
  settle(
    operation: string,
    source: Source,
    linked: readonly Delivery[],
    count: number,
    call: () => Promise<Error | undefined>,
  ): Promise<void> {
    const span = this.start(operation, source.topic, this.api.ROOT_CONTEXT, {
      kind: this.api.SpanKind.CLIENT,
      links: this.linksTo(linked.map(({ properties }) => properties)),
      attributes: {
        "messaging.operation.type": "settle",
        ...sourceOf(source),
        ...(count === 1 ? placeOf(linked[0]!) : { "messaging.batch.message_count": count }),
      },
    });
    return this.endAfter(span, async (): Promise<void> => {
      const failure = await call();
      if (failure) this.markFailed(span, failure);
    });
  }

  /** A message from an outbox keeps the context that it was made in. The others get that of the new span. */
  private startSend(
    topic: string,
    messages: readonly OutgoingMessage[],
    attributes: OpenTelemetry.Attributes,
  ): { span: OpenTelemetry.Span; traced: OutgoingMessage[] } {
    const { context, propagation, SpanKind, trace } = this.api;
    const links = messages.map(({ properties }) => this.linksTo([properties ?? {}]));
    const span = this.start("send", topic, context.active(), {
      kind: links.every((own) => own.length > 0) ? SpanKind.CLIENT : SpanKind.PRODUCER,
      links: links.flat().slice(0, LINKS_MAX),
      attributes,
    });
    const carrier: Record<string, string> = {};
    propagation.inject(trace.setSpan(context.active(), span), carrier);
    const traced = messages.map((message, place) =>
      links[place]!.length > 0 ? message : withContext(message, carrier),
    );
    return { span, traced };
  }

  private linksTo(carriers: readonly Properties[]): OpenTelemetry.Link[] {
    const { propagation, ROOT_CONTEXT, trace } = this.api;
    return carriers.flatMap((carrier: Properties): OpenTelemetry.Link[] => {
      const context = trace.getSpanContext(propagation.extract(ROOT_CONTEXT, carrier));
      return context ? [{ context }] : [];
    });
  }

  private start(
    operation: string,
    topic: string,
    parent: OpenTelemetry.Context,
    options: OpenTelemetry.SpanOptions,
  ): OpenTelemetry.Span {
    const attributes = {
      "messaging.system": "gantry",
      "messaging.operation.name": operation,
      "messaging.operation.type": operation,
      "messaging.destination.name": topic,
      ...options.attributes,
    };
    return this.api.trace.getTracer("gantrymq").startSpan(`${operation} ${topic}`, { ...options, attributes }, parent);
  }

  private markFailed(span: OpenTelemetry.Span, error: Error): void {
    span.setAttribute("error.type", error instanceof GantryError ? error.code : error.name);
    span.setStatus({ code: this.api.SpanStatusCode.ERROR, message: error.message });
  }

  private async endAfter<Result>(span: OpenTelemetry.Span, work: () => Result | Promise<Result>): Promise<Result> {
    try {
      return await work();
    } catch (thrown) {
      this.markFailed(span, asError(thrown));
      throw thrown;
    } finally {
      span.end();
    }
  }
}

let loaded: { tracing: Tracing | undefined } | undefined;

function load(): Tracing | undefined {
  try {
    return new Tracing(createRequire(import.meta.url)("@opentelemetry/api") as Api);
  } catch {
    process.emitWarning("gantrymq makes no spans, because it cannot load @opentelemetry/api. Install it beside it.");
    return undefined;
  }
}

/** Undefined, for the price of reading one property, until the application registers a tracer provider. */
export function activeTracing(): Tracing | undefined {
  if (!(globalThis as { [REGISTRY]?: { trace?: unknown } })[REGISTRY]?.trace) return undefined;
  return (loaded ??= { tracing: load() }).tracing;
}
