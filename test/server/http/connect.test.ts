import { once } from "node:events";
import { rm } from "node:fs/promises";
import { type IncomingMessage, request } from "node:http";
import { connect } from "node:net";
import { text as readText } from "node:stream/consumers";
import { create, toBinary } from "@bufbuild/protobuf";
import { Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";
import { encodeEnvelope } from "@connectrpc/connect/protocol";
import { compressionGzip, createConnectTransport, createGrpcWebTransport } from "@connectrpc/connect-node";
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from "vitest";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { Consumer, ReadRequestSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { ErrorSchema } from "../../../gen/gantry/v1/error_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { type Server, startServer } from "../../../src/server/server.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { Clients, CLUSTER_KEY, collect, writeClusterKey } from "../security/harness.js";

let [folder, server, clients] = [] as unknown as [string, Server, Clients];
let topics = 0;

beforeAll(async () => {
  folder = await makeTemporaryDirectory();
  server = await startServer({ http: "127.0.0.1:0", clusterKey: await writeClusterKey(folder) });
  clients = new Clients(server.address);
});

afterAll(async () => {
  await clients.close();
  await server.close();
  await rm(folder, { recursive: true });
});

async function newTopic() {
  const name = `topic-${topics++}`;
  await clients.root.admin.createTopic({ name, queues: 1 });
  return name;
}

/** The status, and Gantry's own code from the details. */
function failureOf(call: Promise<unknown>) {
  return call.then(
    () => "OK",
    (error: ConnectError) => `${Code[error.code]} ${error.findDetails(ErrorSchema)[0]?.code}`,
  );
}

function generated(createTransport = createConnectTransport, useBinaryFormat = true, token = CLUSTER_KEY, more = {}) {
  const sign: Interceptor = (next) => (call) => (call.header.set("authorization", `Bearer ${token}`), next(call));
  const options = { baseUrl: `${server.url}/api`, useBinaryFormat, interceptors: [sign], ...more };
  const transport = createTransport({ ...options, httpVersion: "1.1" });
  return {
    producer: createClient(Producer, transport),
    consumer: createClient(Consumer, transport),
    admin: createClient(Admin, transport),
  };
}

function untilFinished() {
  const controller = new AbortController();
  onTestFinished(() => controller.abort());
  return controller;
}

describe.each([
  ["Connect in binary", createConnectTransport, true],
  ["Connect in JSON", createConnectTransport, false],
  ["gRPC-Web in binary", createGrpcWebTransport, true],
  ["gRPC-Web in JSON", createGrpcWebTransport, false],
])("%s", (_, createTransport, binary) => {
  const dial = (token?: string, more?: object) => generated(createTransport, binary, token, more);

  it("consumes with Pull and unary calls, and hands on what a cancelled pull held", async () => {
    const { producer, consumer } = dial();
    const topic = await newTopic();
    await producer.send({ topic, messages: ["a", "b"].map((text) => ({ body: Buffer.from(text), tag: "é" })) });
    const take = async () => {
      const controller = new AbortController();
      const responses = consumer.pull({ topic, group: "g", maxMessages: 1, renewLeases: true }, controller);
      for await (const { messages } of responses) {
        if (!messages[0]) continue;
        const { stale } = await consumer.ack({ leases: [messages[0].lease] });
        controller.abort();
        return [Buffer.from(messages[0].body).toString(), messages[0].tag, stale];
      }
    };
    expect([await take(), await take()]).toEqual([
      ["a", "é", []],
      ["b", "é", []],
    ]);
  });

  it("gives an error's details, in a call and in a stream", async () => {
    const { admin, consumer } = dial();
    expect(await failureOf(admin.describeTopic({ topic: "nope" }))).toBe("NotFound TOPIC_NOT_FOUND");
    expect(await failureOf(collect(consumer.read({ topic: "nope" })))).toBe("NotFound TOPIC_NOT_FOUND");
    const stranger = dial("wrong");
    expect(await failureOf(stranger.admin.listTopics({}))).toBe("Unauthenticated UNAUTHENTICATED");
    expect(await failureOf(collect(stranger.consumer.read({ topic: "a" })))).toBe("Unauthenticated UNAUTHENTICATED");
  });

  it("holds a principal to its rules, and ends its stream when its token is revoked", async () => {
    const topic = await newTopic();
    await dial().producer.send({ topic, messages: [{}] });
    const { id, token } = await clients.principal(topic, { right: "consume", topic });
    const { admin, consumer } = dial(token);
    expect(await failureOf(admin.deleteTopic({ topic }))).toBe("PermissionDenied PERMISSION_DENIED");
    const responses = consumer.read({ topic, follow: true })[Symbol.asyncIterator]();
    await responses.next();
    await clients.root.access.revokeCredential(id);
    const rest = collect({ [Symbol.asyncIterator]: () => responses });
    expect(await failureOf(rest)).toBe("Unauthenticated UNAUTHENTICATED");
  });

  it("carries the largest body, and refuses more bytes or items, also compressed", async () => {
    const topic = await newTopic();
    const { producer, consumer } = dial(CLUSTER_KEY, { sendCompression: compressionGzip });
    const body = Buffer.alloc(binary ? 4_000_000 : 300_000, 0xfe);
    await producer.send({ topic, messages: [{ body }] });
    const [read] = (await collect(consumer.read({ topic }))).flatMap(({ messages }) => messages);
    expect(body.equals(read!.body)).toBe(true);
    const refused = "InvalidArgument LIMIT_EXCEEDED";
    expect(await failureOf(producer.send({ topic: "t".repeat(7e6) }))).toBe(refused);
    expect(await failureOf(dial().producer.send({ topic: "t".repeat(5e6) }))).toBe(refused);
    expect(await failureOf(consumer.ack({ leases: Array<string>(200_001).fill("a") }))).toBe(refused);
  });
});

/** A stream whose client reads nothing until it is told to. */
async function openRead(topic: string, headers = {}, body?: Uint8Array) {
  const call = request(`${server.url}/api/gantry.v1.Consumer/Read`, {
    method: "POST",
    headers: { "content-type": "application/connect+proto", authorization: `Bearer ${CLUSTER_KEY}`, ...headers },
    agent: false,
    signal: untilFinished().signal,
  });
  call.on("error", () => undefined);
  call.end(body ?? encodeEnvelope(0, toBinary(ReadRequestSchema, create(ReadRequestSchema, { topic, follow: true }))));
  const [response] = (await once(call, "response")) as [IncomingMessage];
  return response.on("error", () => undefined);
}

const textOf = async (response: IncomingMessage) => Buffer.concat(await collect(response)).toString();

it("ends a stream at its deadline", async () => {
  expect(await textOf(await openRead(await newTopic(), { "connect-timeout-ms": "50" }))).toMatch(/deadline_exceeded/);
});

it.each([[[]], [[0, 0, 0, 0, 9, 1]], [[2, 0, 0, 0, 0]], [[0, 0, 0, 0, 1, 255]]])(
  "refuses the bytes %j",
  async (bytes) => {
    expect(await textOf(await openRead("", {}, Buffer.from(bytes)))).toMatch(/invalid_argument/);
  },
);

it("keeps little for a reader that has stopped, and then gives it everything", async () => {
  const topic = await newTopic();
  const [count, body] = [40, Buffer.alloc(1 << 20)];
  const producer = clients.root.producer();
  await Promise.all(Array.from({ length: count }, () => producer.send(topic, { body })));
  const response = await openRead(topic);
  const waitingBytes = async () => {
    const page = await (
      await fetch(`${server.url}/metrics`, { headers: { authorization: `Bearer ${CLUSTER_KEY}` } })
    ).text();
    return [...page.matchAll(/^gantry_response_bytes\S* (\d+)/gm)].reduce((sum, [, bytes]) => sum + Number(bytes), 0);
  };
  await expect.poll(waitingBytes).toBeGreaterThan(2 * body.length);
  await collect(clients.root.read({ topic }));
  expect(await waitingBytes()).toBeLessThan(8 * body.length);
  let bytes = 0;
  response.on("data", (chunk: Buffer) => (bytes += chunk.length));
  await expect.poll(() => bytes).toBeGreaterThan(count * body.length);
  await expect.poll(waitingBytes).toBe(0);
});

it("bounds its streams, answers other calls meanwhile, and frees those that are dropped", async () => {
  const { producer, consumer, admin } = generated();
  const topic = await newTopic();
  await producer.send({ topic, messages: [{}] });
  const follow = (controller: AbortController) =>
    failureOf(consumer.read({ topic, follow: true }, controller)[Symbol.asyncIterator]().next());
  const controllers = Array.from({ length: 65 }, untilFinished);
  const outcomes = await Promise.all(controllers.map(follow));
  expect(outcomes.filter((outcome) => outcome !== "OK")).toEqual(["ResourceExhausted BROKER_BUSY"]);
  expect(await failureOf(admin.listTopics({}))).toBe("OK");
  for (const controller of controllers) controller.abort();
  await expect.poll(() => follow(untilFinished())).toBe("OK");
});

describe("calls that are pipelined behind a stream", () => {
  /** As bytes, since Node's client does not pipeline. */
  function call(method: string, body: Uint8Array, ...headers: string[]) {
    const head = [`POST /api/gantry.v1.${method} HTTP/1.1`, "host: localhost", `content-length: ${body.length}`];
    return Buffer.concat([Buffer.from([...head, ...headers, "", ""].join("\r\n")), body]);
  }
  const listing = (...headers: string[]) =>
    call("Admin/ListTopics", Buffer.from("{}"), "content-type: application/json", ...headers);

  async function pipeline(calls: Buffer[], streamMs: number) {
    const own = await startServer({ http: "127.0.0.1:0" });
    onTestFinished(() => own.close());
    const { admin, producer } = generated(undefined, true, CLUSTER_KEY, { baseUrl: `${own.url}/api` });
    await producer.send({ topic: "piped", messages: [{}] });
    const follow = toBinary(ReadRequestSchema, create(ReadRequestSchema, { topic: "piped", follow: true }));
    const headers = ["content-type: application/connect+proto", `connect-timeout-ms: ${streamMs}`];
    const socket = connect(Number(new URL(own.url!).port), "127.0.0.1");
    socket.write(Buffer.concat([call("Consumer/Read", encodeEnvelope(0, follow), ...headers), ...calls]));
    return { socket, admin };
  }

  it("leave no place taken when their connection drops", async () => {
    const { socket, admin } = await pipeline(Array<Buffer>(64).fill(listing()), 60_000);
    await once(socket, "data");
    socket.destroy();
    await expect.poll(() => failureOf(admin.listTopics({}))).toBe("OK");
  });

  it("are answered in turn, and refused past a limit", async () => {
    const { socket } = await pipeline([...Array<Buffer>(16).fill(listing()), listing("connection: close")], 300);
    const statuses = [...(await readText(socket)).matchAll(/HTTP\/1.1 (\d+)/g)].map(([, status]) => Number(status));
    expect(statuses).toEqual([...Array<number>(17).fill(200), 429]);
  });
});

it("gives sends that arrive together their own receipts, and lets no refusal touch another", async () => {
  const { producer, consumer } = generated();
  const topic = await newTopic();
  const outcomes = await Promise.all(
    Array.from({ length: 40 }, (_, index) => {
      const message = { tag: `${index}`, orderKey: "one", deliverAtMs: index % 10 === 0 ? 2n ** 50n : 0n };
      return producer.send({ topic, messages: [message] }).then(
        ({ results }) => results[0]!.id,
        () => undefined,
      );
    }),
  );
  const stored = (await collect(consumer.read({ topic }))).flatMap(({ messages }) => messages);
  expect(stored).toHaveLength(36);
  for (const { tag, id } of stored) expect(outcomes[Number(tag)]).toBe(id);
});

it("speaks gRPC-Web's text mode, also to a request that is padded in parts", async () => {
  const topic = await newTopic();
  await generated().producer.send({ topic, messages: [{ body: Buffer.alloc(100_000, 7) }] });
  const call = async (name: string) => {
    const bytes = Buffer.from(
      encodeEnvelope(0, toBinary(ReadRequestSchema, create(ReadRequestSchema, { topic: name }))),
    );
    const response = await fetch(`${server.url}/api/gantry.v1.Consumer/Read`, {
      method: "POST",
      headers: { "content-type": "application/grpc-web-text", authorization: `Bearer ${CLUSTER_KEY}` },
      body: bytes.toString("base64", 0, 5) + bytes.toString("base64", 5),
    });
    expect(response.headers.get("content-type")).toBe("application/grpc-web-text+proto");
    return Buffer.concat((await response.text()).match(/[^=]+/g)!.map((part) => Buffer.from(part, "base64")));
  };
  const answer = await call(topic);
  expect(answer.includes(Buffer.alloc(100_000, 7))).toBe(true);
  expect(answer.subarray(-30).toString()).toContain("grpc-status: 0");
  expect((await call("missing")).toString()).toMatch(/grpc-status: 5\b/);
});
