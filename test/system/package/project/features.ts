// A user's program that needs every feature which a way of loading the package could lose. It throws if one is missing.
import * as assert from "node:assert";
import { once } from "node:events";
import { request as httpRequest } from "node:http";
import * as http2 from "node:http2";
import { buffer, text } from "node:stream/consumers";
import { create } from "@bufbuild/protobuf";
import { INVALID_SPAN_CONTEXT, trace, type Tracer } from "@opentelemetry/api";
import { connect, GantryError } from "gantrymq";
import { startServer } from "gantrymq/server";
import { Admin, createClient, Producer, SendRequestSchema } from "gantrymq/v1";
import { z } from "zod";

async function page(url: string, json?: string): Promise<string> {
  const post = json ? { method: "POST", headers: { "content-type": "application/json" } } : {};
  return text((await once(httpRequest(url, { agent: false, ...post }).end(json), "response"))[0]);
}

/** One gRPC request, and the bytes of its answer as text. */
async function rawCall(address: string, path: string, request: number[]): Promise<string> {
  const session = http2.connect(`http://${address}`);
  const stream = session.request({ ":method": "POST", ":path": path, "content-type": "application/grpc" });
  stream.end(Buffer.from([0, 0, 0, 0, request.length, ...request]));
  const answer = await buffer(stream);
  session.close();
  return answer.toString("latin1");
}

function traceInto(names: string[]): void {
  const startSpan = (name: string) => (names.push(name), trace.wrapSpanContext(INVALID_SPAN_CONTEXT));
  trace.disable();
  trace.setGlobalTracerProvider({ getTracer: () => ({ startSpan }) as unknown as Tracer });
}

export async function useEverything(): Promise<string> {
  const spans: string[] = [];
  traceInto(spans);
  const server = await startServer({ http: "127.0.0.1:0", rocketmq: "127.0.0.1:0" });
  const client = connect(server.address);
  const producer = createClient(Producer, server.address);
  const admin = createClient(Admin, server.address);

  // A delay and a backoff need the server's timers, and a lone acknowledgement needs the SDK's.
  await client.admin.createTopic({ name: "orders" });
  await client.producer().send("orders", { body: '{"total":1}', delayMs: 20 });
  const request = create(SendRequestSchema, { topic: "orders", messages: [{ body: Buffer.from('{"total":2}') }] });
  const offset: bigint | undefined = (await producer.send(request)).results[0]!.offset;
  assert.strictEqual(typeof offset, "bigint");
  let sum = 0;
  await client.consume({ topic: "orders", group: "billing", limit: 2 }, (message) => {
    assert.ok(message.storedAt instanceof Date && message.body instanceof Uint8Array);
    sum += message.json(z.object({ total: z.number() })).total;
  }).closed;
  assert.strictEqual(sum, 3);
  assert.ok(spans.includes("send orders") && spans.includes("process orders"), spans.join());

  await assert.rejects(client.admin.describeTopic("none"), GantryError);
  // @ts-expect-error A name is a string, so the types are really there.
  await assert.rejects(admin.describeTopic({ name: 7 }), GantryError);
  await assert.rejects(startServer({ listen: "nowhere" }), GantryError);

  assert.match(await page(`${server.url}/`), /<title>/);
  assert.ok((await page(`${server.url}/console.js`)).length > 50_000);
  assert.match(await page(`${server.url}/metrics`), /^gantry_/m);
  assert.match(await page(`${server.url}/api/gantry.v1.Admin/ListTopics`, "{}"), /orders/);
  const symbol = [...Buffer.from("gantry.v1.Producer")];
  for (const version of ["v1", "v1alpha"]) {
    const path = `/grpc.reflection.${version}.ServerReflection/ServerReflectionInfo`;
    assert.match(await rawCall(server.address, path, [0x22, symbol.length, ...symbol]), /SendRequest/);
  }
  assert.notStrictEqual(await rawCall(server.rocketmq!, "/apache.rocketmq.v2.MessagingService/QueryRoute", []), "");

  producer.close();
  admin.close();
  await client.close();
  await server.close();
  return "intact";
}
