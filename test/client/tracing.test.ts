import { context, propagation, SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node";
import { afterAll, afterEach, beforeAll, expect, it } from "vitest";
import { startServer } from "../../src/server/server.js";
import { connect } from "../../src/client/index.js";
import { LIMITS } from "../../src/common/model/limits.js";

let server;
let client;

beforeAll(async () => {
  server = await startServer();
  client = connect(server.address);
});

afterAll(async () => {
  await client.close();
  await server.close();
});

afterEach(() => {
  for (const api of [trace, context, propagation]) api.disable();
});

function setUpTracing() {
  const exporter = new InMemorySpanExporter();
  new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register();
  return (name) => exporter.getFinishedSpans().filter((span) => span.name === name);
}

async function storedProperties(topic) {
  const found: object[] = [];
  for await (const { properties } of client.read({ topic })) found.push({ ...properties });
  return found;
}

it("adds nothing to a message without a tracer provider", async () => {
  await client.producer().send("plain", { body: "x" });
  expect(await storedProperties("plain")).toEqual([{}]);
});

it("continues the sender's trace in the handler, and marks a failed attempt", async () => {
  const spans = setUpTracing();
  const message = { body: "paid", properties: { region: "eu" } };
  const { id } = await trace.getTracer("shop").startActiveSpan("checkout", (span) => {
    span.end();
    return client.producer().send("orders", message);
  });
  expect(message.properties).toEqual({ region: "eu" });
  const [send] = spans("send orders");
  const { traceId, spanId } = send!.spanContext();
  expect(send).toMatchObject({ kind: SpanKind.PRODUCER, attributes: { "messaging.message.id": id } });
  expect(traceId).toBe(spans("checkout")[0]!.spanContext().traceId);
  expect(await storedProperties("orders")).toEqual([{ region: "eu", traceparent: `00-${traceId}-${spanId}-01` }]);

  await client.admin.createGroup({ topic: "orders", name: "billing", backoffMs: [1] });
  const active: unknown[] = [];
  const consumer = client.consume({ topic: "orders", group: "billing", onError() {} }, async ({ attempt }) => {
    await Promise.resolve();
    active.push(trace.getActiveSpan()?.spanContext().spanId);
    if (attempt === 1) throw new RangeError("declined");
  });
  await expect.poll(() => spans("process orders").length).toBe(2);
  await consumer.close();
  const [failed, done] = spans("process orders");
  expect(active).toEqual([failed!.spanContext().spanId, done!.spanContext().spanId]);
  expect(failed).toMatchObject({ status: { code: SpanStatusCode.ERROR }, attributes: { "error.type": "RangeError" } });
  const broker = { "server.address": "127.0.0.1", "server.port": Number(server.address.split(":")[1]) };
  for (const span of [send, done]) expect(span!.attributes).toMatchObject(broker);
  for (const operation of ["nack", "ack"]) {
    expect(spans(`${operation} orders`)).toMatchObject([
      {
        kind: SpanKind.CLIENT,
        status: { code: SpanStatusCode.UNSET },
        links: [{ context: { traceId, spanId } }],
        attributes: {
          ...broker,
          "messaging.operation.name": operation,
          "messaging.operation.type": "settle",
          "messaging.consumer.group.name": "billing",
          "messaging.message.id": id,
        },
      },
    ]);
  }
  expect(done).toMatchObject({
    kind: SpanKind.CONSUMER,
    status: { code: SpanStatusCode.UNSET },
    parentSpanContext: { traceId, spanId },
    attributes: { "messaging.consumer.group.name": "billing", "messaging.message.id": id },
  });
});

it("links a batch to each of its sends, in a transaction too, and keeps their order", async () => {
  const spans = setUpTracing();
  const producer = client.producer({ transactionGroup: "shop" });
  const receipts = await Promise.all([1, 2].map(() => producer.send("batches", { orderKey: "k" })));
  expect(receipts.map(({ offset }) => offset)).toEqual([0, 1]);
  await (await producer.prepare("batches", { orderKey: "k" })).commit();
  const consumer = client.consumeBatches({ topic: "batches", group: "g" }, () => undefined);
  await expect
    .poll(() => spans("process batches").flatMap(({ links }) => links.map((link) => link.context.spanId)))
    .toEqual(spans("send batches").map((span) => span.spanContext().spanId));
  await consumer.close();
});

it("keeps a context that a message brings, and leaves its own out where there is no room", async () => {
  const spans = setUpTracing();
  const brought = { traceparent: `00-${"a".repeat(32)}-${"b".repeat(16)}-01` };
  const many = Object.fromEntries(Array.from({ length: LIMITS.properties }, (_, index) => [`p${index}`, ""]));
  const large = { p: "x".repeat(LIMITS.propertyBytes - 1) };
  for (const properties of [brought, many, large]) await client.producer().send("edges", { queue: 0, properties });
  expect(await storedProperties("edges")).toEqual([brought, many, large]);
  expect(spans("send edges")[0]!.links[0]!.context.spanId).toBe("b".repeat(16));

  await expect(client.producer().send("bad", { properties: { n: 1 } })).rejects.toThrow(/must be a string/);
  expect(spans("send bad")[0]!.attributes["error.type"]).toBe("INVALID_ARGUMENT");
});
