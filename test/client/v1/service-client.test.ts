import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { DescService } from "@bufbuild/protobuf";
import { Server, ServerCredentials, type ServerDuplexStream } from "@grpc/grpc-js";
import { expect, it, onTestFinished } from "vitest";
import * as v1 from "../../../src/client/v1/index.js";
import { createAuthority, issueCertificate } from "../../../src/common/rpc/certificates.js";
import { encode, sameBytes } from "../../../src/common/rpc/codec.js";
import { filesIn, root } from "../../../scripts/project.js";
import { freePort } from "../../support/gantry-process.js";
import { all, setUp } from "../harness.js";

const frame = (body: string) => ({ topic: "orders", messages: [{ body: Buffer.from(body), orderKey: "a" }] });

function clientOf<Service extends DescService>(service: Service, address: string, options?: v1.ServiceClientOptions) {
  const client = v1.createClient(service, address, options);
  onTestFinished(() => client.close());
  return client;
}

/** A server whose SendStream is `handler`. */
async function mock(
  handler: (call: ServerDuplexStream<Buffer, Buffer>) => void,
  credentials = ServerCredentials.createInsecure(),
) {
  const server = new Server();
  server.register("/gantry.v1.Producer/SendStream", handler, sameBytes, sameBytes, "bidi");
  onTestFinished(() => server.forceShutdown());
  const port = await new Promise((resolve) => server.bindAsync("127.0.0.1:0", credentials, (_, port) => resolve(port)));
  return `127.0.0.1:${port}`;
}

it("exports all that is generated from the public protos", async () => {
  for (const file of filesIn("gen/gantry/v1"))
    expect(Object.keys(v1)).toEqual(expect.arrayContaining(Object.keys(await import(join(root, file)))));
});

it("makes unary calls and streams of both kinds", async () => {
  const { address } = await setUp();
  const producer = clientOf(v1.Producer, address);
  expect((await producer.send(frame("a"))).results[0]!.offset).toBe(0n);
  const answers = await all(producer.sendStream([frame("b"), frame("c")]));
  expect(answers.map(({ results }) => results[0]!.offset)).toEqual([1n, 2n]);
  const pages = await all(clientOf(v1.Consumer, address).read({ topic: "orders" }));
  expect(pages.flatMap(({ messages }) => messages.map(({ body }) => Buffer.from(body).toString()))).toEqual([..."abc"]);
});

it("fails with Gantry's codes", async () => {
  const { address, producer } = await setUp();
  await producer.send("orders", { body: "a" });
  const consumer = clientOf(v1.Consumer, address);
  const follow = (options?: v1.ServiceCallOptions) => all(consumer.read({ topic: "orders", follow: true }, options));
  await expect(all(consumer.read({ topic: "none" }))).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });
  await expect(all(consumer.read({ queues: [-1] }))).rejects.toMatchObject({ code: "INVALID_ARGUMENT" });
  await expect(follow({ timeoutMs: 50 })).rejects.toMatchObject({ code: "TIMEOUT" });
  await expect(follow({ signal: AbortSignal.timeout(50) })).rejects.toMatchObject({ code: "CANCELLED" });
  const open = follow();
  consumer.close();
  await expect(open).rejects.toMatchObject({ code: "CLOSED" });
  const nowhere = clientOf(v1.Admin, `127.0.0.1:${await freePort()}`, { timeoutMs: 100 });
  await expect(nowhere.listTopics({})).rejects.toMatchObject({ code: "UNAVAILABLE" });
  await expect(nowhere.listTopics({}, { waitForReady: true })).rejects.toBeInstanceOf(v1.GantryError);
  expect(() => v1.createClient(v1.SendRequestSchema as never, address)).toThrow(/must be a service/);
});

it("makes a client stream, with TLS and a token", async () => {
  const authority = createAuthority();
  const { cert, key } = issueCertificate(authority.key, "mock", ["127.0.0.1"], 1);
  const tls = ServerCredentials.createSsl(null, [{ cert_chain: Buffer.from(cert), private_key: Buffer.from(key) }]);
  const address = await mock((call) => {
    let queue = 0;
    call.on("data", () => queue++);
    const id = String(call.metadata.get("authorization"));
    call.on("end", () =>
      call.write(encode(v1.SendStreamResponseSchema, { results: [{ id, queue }] }), () => call.end()),
    );
  }, tls);
  const sendStream = { ...v1.Producer.method.sendStream, methodKind: "client_streaming" as const };
  const service = { ...v1.Producer, methods: [sendStream], method: { sendStream } };
  const client = clientOf(service, address, { token: "secret", tls: { ca: authority.cert } });
  expect((await client.sendStream([frame("a"), frame("b")])).results).toMatchObject([
    { id: "Bearer secret", queue: 2 },
  ]);
});

it("holds back both ways, and ends both when the loop is left", async () => {
  const large = "x".repeat(1 << 20);
  const seen = { taken: 0, answered: 0, cancelled: false, returned: false };
  const address = await mock((call) => {
    const response = encode(v1.SendStreamResponseSchema, { results: [{ id: large }] });
    const answer = () => ++seen.answered < 200 && !call.cancelled && call.write(response, answer);
    call.on("cancelled", () => (seen.cancelled = true));
    answer();
  });
  function* endless() {
    try {
      while (++seen.taken < 200) yield frame(large);
    } finally {
      seen.returned = true;
    }
  }
  for await (const _ of clientOf(v1.Producer, address).sendStream(endless())) {
    for (let before = -1; before !== seen.taken + seen.answered; await sleep(300)) before = seen.taken + seen.answered;
    break;
  }
  await expect.poll(() => seen).toMatchObject({ cancelled: true, returned: true });
  expect(Math.max(seen.taken, seen.answered)).toBeLessThan(64);
});

it("cancels the call with what its requests threw", async () => {
  const address = await mock(() => undefined);
  const broken = new Error("No more stock");
  function* requests() {
    yield frame("a");
    throw broken;
  }
  await expect(all(clientOf(v1.Producer, address).sendStream(requests()))).rejects.toBe(broken);
});
