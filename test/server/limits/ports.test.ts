import { once } from "node:events";
import { connect as connectHttp2 } from "node:http2";
import { Agent, request } from "node:http";
import { connect as connectTcp } from "node:net";
import { text as textOf } from "node:stream/consumers";
import { setImmediate as nextTurn } from "node:timers/promises";
import { gzipSync } from "node:zlib";
import { describe, expect, it, onTestFinished } from "vitest";
import { ReadRequestSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { SendRequestSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { startBroker } from "../../../src/server/node/start-node.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { encode } from "../../../src/common/rpc/codec.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { connectTo, group, leasesOf, temporaryDirectory, topic } from "../grpc/harness.js";
import { startSimulated } from "../grpc/simulated-node.js";
import { RawClient } from "../rocketmq/raw-client.js";
import { writeClusterKey } from "../security/harness.js";

const MIB = 1024 * 1024;
const SEND = "/gantry.v1.Producer/Send";

function prefix(bytes: number, compressed = false) {
  const head = Buffer.alloc(5, compressed ? 1 : 0);
  head.writeUInt32BE(bytes, 1);
  return head;
}

/** Calls in bare HTTP/2, which can leave a request unfinished. */
function bare(address: string) {
  const session = connectHttp2(`http://${address}`).on("error", () => undefined);
  // Node 20 corrupts its heap if a session is destroyed while it handles a frame, and a test may end inside one.
  onTestFinished(() => nextTurn().then(() => session.destroy()));
  return (path: string, bytes: Buffer[], headers = {}) => {
    const stream = session.request({
      ":method": "POST",
      ":path": path,
      "content-type": "application/grpc",
      ...headers,
    });
    for (const part of bytes) stream.write(part);
    const status = new Promise<string>((resolve) => {
      const take = (got) => "grpc-status" in got && resolve(`${got["grpc-status"]} ${decodeURI(got["grpc-message"])}`);
      stream
        .on("response", take)
        .on("trailers", take)
        .on("error", () => undefined)
        .resume();
    });
    return { stream, status };
  };
}

const busy = (text: RegExp) => ({ code: "BROKER_BUSY", retryable: true, message: expect.stringMatching(text) });

describe("connections", () => {
  it.each([
    [{ connections: 2 }, /limit on connections, 2,/],
    [{ connectionsPerAddress: 2 }, /limit on connections from one address, 2,/],
  ])("past %o are refused by name, while probes and nodes get in", async (portLimits, text) => {
    const { node, nameServer } = await startSimulated(undefined, { portLimits });
    const [second, third] = [connectTo(node.address), connectTo(node.address)];
    await Promise.all([nameServer.describeCluster(), second.nameServer.describeCluster()]);
    await expect(third.nameServer.describeCluster()).rejects.toMatchObject(busy(text));
    expect((await third.health.check()).status).toBe(1);
    await startJoined(node.address);
    expect((await nameServer.describeCluster()).brokers).toHaveLength(2);
    second.close();
    await expect.poll(() => third.nameServer.describeCluster().then(Boolean, () => false)).toBe(true);
  });

  it("that say nothing make room for each other, and never push a client out", async () => {
    const { node, fill, consumer, producer } = await startSimulated(undefined, { portLimits: { newConnections: 4 } });
    await fill(1, 1);
    const pull = consumer.pull({ topic, group, maxMessages: 9 });
    await pull.take(1);
    const closed: number[] = [];
    for (let index = 0; index < 10; index++) {
      const socket = connectTcp(Number(node.address.split(":")[1]), "127.0.0.1").on("error", () => undefined);
      onTestFinished(() => void socket.destroy());
      await once(
        socket.on("close", () => closed.push(index)),
        "data",
      );
    }
    await expect.poll(() => [...closed].sort()).toEqual([0, 1, 2, 3, 4, 5]);
    await connectTo(node.address).nameServer.describeCluster();
    await producer.send({ topic, messages: [{ queue: 1 }] });
    await pull.take(1);
  });
});

describe("connections to the HTTP port", () => {
  async function startHttp() {
    const url = (await startSimulated(undefined, { http: "127.0.0.1:0" })).node.url!;
    /** A connection of its own, and a way to make calls on it. */
    const open = () => {
      const agent = new Agent({ keepAlive: true, maxSockets: 1 });
      onTestFinished(() => agent.destroy());
      const post = async (path = "/api/gantry.v1.Admin/ListTopics") => {
        const call = request(url + path, { method: "POST", headers: { "content-type": "application/json" }, agent });
        const [response] = await once(call.end("{}"), "response");
        return { status: response.statusCode, text: await textOf(response), reused: call.reusedSocket };
      };
      return { post, close: () => agent.destroy() };
    };
    return { open, port: Number(new URL(url).port) };
  }

  it("past 256 from one address are refused by name, while probes get in", async () => {
    const { open } = await startHttp();
    const held = Array.from({ length: 256 }, open);
    for (let from = 0; from < held.length; from += 32) {
      const answers = await Promise.all(held.slice(from, from + 32).map(({ post }) => post()));
      expect(answers).toMatchObject(Array(32).fill({ status: 200 }));
    }
    const late = open();
    expect(await late.post()).toMatchObject({ status: 429, text: expect.stringMatching(/from one address, 256,/) });
    expect((await late.post("/healthz")).status).toBe(200);
    held[0].close();
    await expect.poll(async () => (await late.post()).status).toBe(200);
  });

  it("that say nothing make room for each other, and never push a client out", async () => {
    const { open, port } = await startHttp();
    const client = open();
    await client.post();
    const closed: number[] = [];
    for (let index = 0; index < 260; index++) {
      const socket = connectTcp(port, "127.0.0.1").on("error", () => undefined);
      onTestFinished(() => void socket.destroy());
      await once(
        socket.resume().on("close", () => closed.push(index)),
        "connect",
      );
    }
    await expect.poll(() => [...closed].sort()).toEqual([0, 1, 2, 3]);
    expect(await client.post()).toMatchObject({ status: 200, reused: true });
  });
});

async function startJoined(nameServer: string) {
  const [disk, data] = [nodeDisk, await temporaryDirectory()];
  const broker = await startBroker({ name: "second", nameServers: [nameServer], data, disk, clock: systemClock });
  onTestFinished(() => broker.close());
}

describe("open calls", () => {
  it("streams at their limit hold up neither acknowledgements nor another connection", async () => {
    const portLimits = { callsPerConnection: 10, calls: 10 };
    const { node, fill, consumer, nameServer } = await startSimulated(undefined, { portLimits });
    await fill(1, 1);
    const messages = await consumer.pull({ topic, group }).take(1);
    const watches = Array.from({ length: 9 }, () => nameServer.watchCluster());
    await Promise.all(watches.map((watch) => watch.next()));
    await expect(nameServer.watchCluster().next()).rejects.toMatchObject(busy(/open streams of one connection, 10,/));
    await consumer.ack({ leases: leasesOf(messages) });

    const other = connectTo(node.address);
    for (let index = 0; index < 8; index++) await other.nameServer.watchCluster().next();
    await expect(other.nameServer.watchCluster().next()).rejects.toMatchObject(busy(/open streams, 10,/));
    for (const watch of watches) watch.cancel();
    await expect
      .poll(() =>
        nameServer
          .watchCluster()
          .next()
          .then(Boolean, () => false),
      )
      .toBe(true);
  });

  it("health watches have a limit of their own", async () => {
    const { health, nameServer } = await startSimulated();
    await Promise.all(Array.from({ length: 128 }, () => health.watch().next()));
    await expect(health.watch().next()).rejects.toMatchObject(busy(/without a credential of one connection, 128,/));
    await nameServer.watchCluster().next();
  });
});

describe("bytes in flight", () => {
  it("a caller without a credential is refused before its request has arrived, on every port", async () => {
    const clusterKey = await writeClusterKey(await temporaryDirectory());
    const { node } = await startSimulated(undefined, { clusterKey, http: "127.0.0.1:0", rocketmq: "127.0.0.1:0" });
    const begun = [prefix(16 * MIB), Buffer.alloc(20_000)];
    expect(await bare(node.address)(SEND, begun).status).toMatch(/^16 .*needs a token/);
    expect(await bare(node.address)("/gantry.peer.v1.Forwarding/Forward", begun).status).toMatch(/^16 .*cluster key/);
    expect(await bare(node.address)("/grpc.health.v1.Health/Check", begun).status).toMatch(/limit of 16,384 bytes/);
    const gateway = bare(node.rocketmq!)("/apache.rocketmq.v2.MessagingService/SendMessage", begun);
    expect(await gateway.status).toMatch(/without a credential/);
    const headers = { "content-type": "application/json", "content-length": MIB };
    const post = request(`${node.url}/api${SEND}`, { method: "POST", headers }).on("error", () => undefined);
    post.write("{");
    expect((await once(post, "response"))[0].statusCode).toBe(401);
    post.destroy();
  });

  it("one connection's unfinished requests are ended at its limit", async () => {
    const { node } = await startSimulated(undefined, { portLimits: { bytesInFlightPerConnection: MIB } });
    const call = bare(node.address);
    const calls = [1, 2, 3].map(() => call(SEND, [prefix(MIB), Buffer.alloc(MIB / 2)]).status);
    expect(await Promise.race(calls)).toMatch(/^8 .*request bytes in flight of one connection, 1,048,576,/);
  });

  it("at the limit for all, the largest holder gives way to a smaller one", async () => {
    const { node, producer } = await startSimulated(undefined, { portLimits: { bytesInFlight: 2 * MIB } });
    const call = bare(node.address);
    const hog = call(SEND, [prefix(4 * MIB)]);
    await new Promise((written) => hog.stream.write(Buffer.alloc(2 * MIB - 1000), written));
    const check = call("/grpc.health.v1.Health/Check", [prefix(0)]);
    check.stream.end();
    await check.status;
    await producer.send({ topic, messages: [{ body: Buffer.alloc(MIB / 2) }] });
    expect(await hog.status).toMatch(/^8 .*request bytes in flight, 2,097,152,/);
  });

  it("responses that a client does not read end its largest stream", async () => {
    const { node, producer } = await startSimulated(undefined, { portLimits: { bytesInFlightPerConnection: MIB } });
    await producer.send({ topic, messages: [{ body: Buffer.alloc(0.75 * MIB) }] });
    const [call, read] = [bare(node.address), encode(ReadRequestSchema, { topic })];
    const streams = [1, 2].map(() =>
      call("/gantry.v1.Consumer/Read", [prefix(read.length), read])
        .stream.pause()
        .end(),
    );
    await expect.poll(() => streams.filter((stream) => stream.closed).length).toBe(1);
  });

  it("are given back, so a stream may carry far more than the limit", async () => {
    const { producer } = await startSimulated(undefined, { portLimits: { bytesInFlight: MIB } });
    const stream = producer.sendStream();
    for (let index = 0; index < 12; index++) {
      stream.write({ topic, messages: [{ body: Buffer.alloc(MIB / 4) }] });
      expect((await stream.next()).results[0].id).not.toBe("");
    }
  });

  it("a compressed request works, and may not expand past the limit", async () => {
    const { node, readAll } = await startSimulated(undefined, { rocketmq: "127.0.0.1:0" });
    const send = (packed: Buffer) => {
      const { stream, status } = bare(node.address)(SEND, [prefix(packed.length, true), packed], {
        "grpc-encoding": "gzip",
      });
      stream.end();
      return status;
    };
    expect(
      await send(gzipSync(encode(SendRequestSchema, { topic, messages: [{ body: Buffer.alloc(9999) }] }))),
    ).toMatch(/^0/);
    expect(await send(gzipSync(Buffer.alloc(16 * MIB + 1)))).toMatch(/^3 .*expands past the limit of 16,777,216/);
    expect(await send(Buffer.from("not gzip"))).toMatch(/^3 .*do not decompress/);
    expect(await readAll()).toMatchObject([{ body: { length: 9999 } }]);

    const raw = new RawClient(node.rocketmq!);
    onTestFinished(() => raw.close());
    const systemProperties = { messageId: "m", bodyEncoding: "GZIP" };
    const message = { topic: { name: topic }, body: gzipSync(Buffer.alloc(4_000_001)), systemProperties };
    const { entries } = await raw.call("SendMessage", { messages: Array(50).fill(message) });
    expect(entries.filter(({ status }) => /expand past/.test(status.message))).toHaveLength(45);
  });

  it("a request of a million empty items is refused undecoded", async () => {
    const { grpc } = await startSimulated();
    const rules = Buffer.alloc(2_000_000, Buffer.of(0x12, 0));
    const error = await new Promise((done) =>
      grpc.makeUnaryRequest("/gantry.v1.Access/CreatePrincipal", (bytes: Buffer) => bytes, Buffer.from, rules, done),
    );
    expect(String(error)).toMatch(/1,000,000 items is over the limit of 200,000/);
  });
});
