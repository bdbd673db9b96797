import { once } from "node:events";
import { rm } from "node:fs/promises";
import http2 from "node:http2";
import { join } from "node:path";
import { afterAll, describe, expect, it, onTestFinished } from "vitest";
import { systemClock } from "../../../../src/common/util/clock.js";
import { silentLogger } from "../../../../src/common/util/logger.js";
import { nodeDisk } from "../../../../src/engine/log/disk/node-disk.js";
import type { CommonOptions } from "../../../../src/server/node/node.js";
import { startNode } from "../../../../src/server/node/start-node.js";
import { bodies, clientOf, range } from "../../../client/harness.js";
import { makeTemporaryDirectory } from "../../../support/gantry-process.js";
import { ManualClock } from "../../../support/manual-clock.js";
import { encodeFrame, jsonOf, RemotingClient, type RemotingOptions } from "../../../support/remoting-client.js";
import { COMPRESSED } from "./compressed-samples.js";
import { bodiesOf, ClassicConsumer, eventually } from "./consumer.js";
import { Clients, makeAuthority, writeClusterKey } from "../../security/harness.js";

const PATIENT = { timeout: 30_000 };
const folder = await makeTemporaryDirectory();
const clusterKey = await writeClusterKey(folder);
let servers = 0;
afterAll(() => rm(folder, { recursive: true, force: true }));

async function start(options: Partial<CommonOptions> = {}) {
  const warnings: string[] = [];
  const logger = { ...silentLogger, warn: (_: object, text: string) => void warnings.push(text) };
  const data = join(folder, String(servers++));
  const node = await startNode({
    data,
    disk: nodeDisk,
    clock: systemClock,
    logger,
    rocketmqRemoting: "127.0.0.1:0",
    ...options,
  });
  onTestFinished(() => node.close());
  const open = async (given?: RemotingOptions, address = node.rocketmqRemoting!) => {
    const client = await RemotingClient.connect(address, given);
    onTestFinished(() => void client.socket.destroy());
    return client;
  };
  return { node, open, warnings };
}

it("names the advertised address in routes and ids", async () => {
  const client = await (await start({ rocketmqRemotingAdvertise: "192.0.2.7:9876" })).open();
  expect(jsonOf(await client.call(106))).toMatchObject({
    brokerAddrTable: { gantry: { brokerAddrs: { 0: "192.0.2.7:9876" } } },
  });
  expect((await client.send("t")).fields.msgId).toMatch(/^C000020700002694/);
});

describe("security", () => {
  it("takes only requests that an access key has signed, and holds them to its rights", async () => {
    const { node, open, warnings } = await start({ clusterKey });
    const clients = new Clients(node.address);
    onTestFinished(() => clients.close());
    const { admin, access } = clients.root;
    for (const name of ["shop.orders", "other"]) await admin.createTopic({ name });
    await access.createPrincipal({ name: "shop", rules: [{ right: "send", topic: "shop.orders" }] });
    const accessKey = await access.createAccessKey({ principal: "shop" });

    for (const key of [undefined, { ...accessKey, secret: "wrong" }, { ...accessKey, id: "unknown" }]) {
      const stranger = await open({ accessKey: key });
      // An error in answer to these two would make clients skip messages.
      const answered: number[] = [];
      for (const code of [14, 36])
        stranger.call(code).then(
          () => answered.push(code),
          () => undefined,
        );
      for (const code of [105, 106, 34, 310, 11, 206, 9999]) expect((await stranger.call(code)).code).toBe(16);
      expect(answered).toEqual([]);
    }
    expect(warnings).toEqual(["Refused a request of a RocketMQ client"]);

    const client = await open({ accessKey });
    expect((await client.call(105, { topic: "shop%orders", SecurityToken: "t" })).code).toBe(0);
    expect((await client.send("shop%orders", { body: "one" })).code).toBe(0);
    expect((await client.send("other")).code).toBe(16);
    expect((await (await open({ accessKey, version: 399 })).call(106, { _UNIQUE_KEY_QUERY: true })).code).toBe(0);
    await access.revokeCredential(accessKey.id);
    expect((await client.send("shop%orders")).code).toBe(16);
  });

  it("takes TLS and plaintext without a certificate, and only TLS with one", async () => {
    const { open } = await start();
    for (const tls of [true, false]) expect((await (await open({ tls })).send("t")).code).toBe(0);
    const secured = await start((await (await makeAuthority(folder, "ca")).issue("node")).files);
    expect((await (await secured.open({ tls: true })).send("t")).code).toBe(0);
    expect(await (await secured.open()).send("t")).toMatchObject({
      code: 16,
      remark: expect.stringContaining("only TLS"),
    });
  });
});

it.each([false, true])("logs a client at the wrong one of the two ports, with TLS: %s", async (tls) => {
  const { node, open, warnings } = await start({ rocketmq: "127.0.0.1:0" });
  (await open({ tls }, node.rocketmq)).oneWay(105, { topic: "t" });
  await expect.poll(() => warnings, PATIENT).toEqual(["A classic RocketMQ client dialled the gRPC gateway"]);
  const session = http2.connect(`${tls ? "https" : "http"}://${node.rocketmqRemoting}`, { rejectUnauthorized: false });
  await new Promise((closed) => session.on("error", () => undefined).on("close", closed));
  expect(warnings[1]).toBe("A gRPC client dialled the port for RocketMQ's classic clients");
});

describe("limits", () => {
  it("refuse a further connection until one has closed", async () => {
    const { open } = await start({ portLimits: { connections: 1 } });
    const [first, second] = [await open(), await open()];
    await first.call(106);
    expect(await second.call(106)).toMatchObject({ code: 2, remark: expect.stringContaining("limit on connections") });
    await first.close();
    await expect.poll(async () => (await second.call(106)).code, PATIENT).toBe(0);
  });

  it("refuse requests past the open ones of a connection, and store only the others", async () => {
    const { node, open } = await start({ portLimits: { callsPerConnection: 10 } });
    const client = await open();
    client.socket.cork();
    const sends = range(30).map(() => client.send("t"));
    client.socket.uncork();
    const codes = (await Promise.all(sends)).map(({ code }) => code);
    expect(new Set(codes)).toEqual(new Set([0, 2]));
    expect(await bodies(clientOf(node.address), "t")).toHaveLength(codes.filter((code) => code === 0).length);
  });

  it("close the connection that holds most in unfinished frames", async () => {
    const { open } = await start({ portLimits: { bytesInFlight: 3 << 20 } });
    const [hog, modest] = [await open(), await open()];
    await Promise.all([hog.call(106), modest.call(106)]);
    hog.socket.write(encodeFrame({ code: 106, body: Buffer.alloc(4 << 20) }).subarray(0, -1));
    await hog.closed;
    expect((await modest.call(106, {}, Buffer.alloc(1 << 20))).code).toBe(0);
  });

  it("close a connection that completes no request for two minutes", async () => {
    const transportClock = new ManualClock();
    const { open } = await start({ transportClock });
    const [trickling, busy] = [await open(), await open()];
    await trickling.call(106);
    const frame = encodeFrame({ code: 106 });
    for (const step of range(5)) {
      trickling.socket.write(frame.subarray(step, step + 1));
      await busy.call(106);
      expect(trickling.socket.destroyed).toBe(false);
      await transportClock.advance(30_000);
    }
    await trickling.closed;
    expect((await busy.call(106)).code).toBe(0);
  });

  it("serve others between the slow requests of one connection", async () => {
    const { open } = await start();
    const [slow, other] = [await open(), await open()];
    let refused = 0;
    slow.socket.cork();
    const sends = range(40).map(() =>
      slow.send("t", { sysFlag: 0x201, body: COMPRESSED.zstdBomb }).then(() => refused++),
    );
    slow.socket.uncork();
    await Promise.race(sends);
    await other.call(106);
    expect(refused).toBeLessThan(40);
    await Promise.all(sends);
  });

  it("stop reading from a client that reads no answers, and go on when it does", async () => {
    const { node, open } = await start({ http: "127.0.0.1:0" });
    const handled = async () => {
      const page = await (await fetch(`${node.url}/metrics`)).text();
      return Number(/^gantry_remoting_requests_total\{request="cluster_info"\} (\d+)$/m.exec(page)?.[1] ?? 0);
    };
    const client = await open();
    const frames = Buffer.concat(range(1000).map(() => encodeFrame({ code: 106 }, true)));
    client.socket.pause().removeAllListeners("data");
    for (const _ of range(150)) client.socket.write(frames);
    let last = 0;
    await expect
      .poll(async () => last === (last = await handled()) && last > 0, { ...PATIENT, interval: 200 })
      .toBe(true);
    expect(last).toBeLessThan(150_000);
    client.socket.resume();
    await expect.poll(handled, PATIENT).toBe(150_000);
  });
});

it("takes retries back from a member that has given the retry queue up, and not while it commits there", async () => {
  const transportClock = new ManualClock();
  const { node, open } = await start({ transportClock });
  const gantry = clientOf(node.address);
  const { admin } = gantry;
  const inFlight = async () => (await admin.describeGroup({ topic: "t", name: "g" })).status.members[0]!.inFlight;
  await (await open()).call(105, { topic: "t" });
  await admin.createGroup({ topic: "t", name: "g", backoffMs: [1] });
  await gantry.producer().send("t", { body: "bad", queue: 0 });
  const former = await ClassicConsumer.start(node.rocketmqRemoting!, "t");
  await former.sendBack((await former.pull(0)).records[0]!);
  const { queueOffset } = (await former.retries())[0]!;
  for (const _ of range(3)) {
    await transportClock.advance(10_000);
    await former.commit(queueOffset, { topic: former.retryTopic });
  }
  expect(await inFlight()).toBe(1);
  await transportClock.advance(20_000);
  await eventually(inFlight).toBe(0);
  const next = await ClassicConsumer.start(node.rocketmqRemoting!, "t", { id: "next" });
  expect(bodiesOf(await next.retries())).toEqual(["bad"]);
});

it("answers the sends that it has read before it stops", async () => {
  const { node, open } = await start();
  const client = await open();
  await client.send("t");
  const sends = range(200).map((index) => client.send("t", { body: String(index) }).catch(() => undefined));
  await once(client.socket, "data");
  await node.close();
  const confirmed = (await Promise.all(sends)).filter((answer) => answer?.code === 0).length;
  const again = await start({ data: node.data });
  expect(await bodies(clientOf(again.node.address), "t")).toHaveLength(1 + confirmed);
});
