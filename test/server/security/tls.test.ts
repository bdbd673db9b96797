import { once } from "node:events";
import { copyFile, rm, writeFile } from "node:fs/promises";
import { request } from "node:https";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { connect as connectTls } from "node:tls";
import { encodeEnvelope } from "@connectrpc/connect/protocol";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { Security } from "../../../src/server/node/security.js";
import { type Server, type ServerOptions, startServer } from "../../../src/server/server.js";
import { connect, type ConnectOptions } from "../../../src/client/index.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { Clients, CLUSTER_KEY, makeAuthority, outcome, recordingLogger, writeClusterKey } from "./harness.js";

const folder = await makeTemporaryDirectory();
const clusterKey = await writeClusterKey(folder);
afterAll(() => rm(folder, { recursive: true }));

it("needs authentication or --insecure beyond loopback, for any listener", async () => {
  const check = async (options: object, address: string) => {
    const logger = recordingLogger();
    const security = await Security.open(options, logger);
    security.close();
    security.checkListener("--http", address);
    return logger.lines.map(({ msg }) => msg).join();
  };
  for (const address of ["127.0.0.1:1", "127.8.9.1:1", "[::1]:1", "LOCALHOST:1"])
    expect(await check({}, address)).toBe("");
  await expect(check({}, "127.0.0.1.example:1")).rejects.toThrow(/^--http .*--insecure/);
  await expect(startServer({ rocketmq: "0.0.0.0:0" })).rejects.toThrow(/^--rocketmq .*--insecure/);
  expect(await check({ insecure: true }, "0.0.0.0:1")).toMatch(/Authentication is off/);
  expect(await check({ clusterKey, allowPlaintext: true }, "0.0.0.0:1")).toMatch(/TLS is off/);
});

const EVERY_PORT = { http: "127.0.0.1:0", rocketmq: "127.0.0.1:0" };
const portsOf = ({ address, url, rocketmq }: Server) =>
  [address, url!, rocketmq!].map((one) => Number(one.split(":").at(-1)));

describeWith(["openssl"], "TLS", () => {
  let ours: Awaited<ReturnType<typeof makeAuthority>>;
  let theirs: typeof ours;
  let node: Awaited<ReturnType<typeof ours.issue>>;
  beforeAll(async () => {
    [ours, theirs] = await Promise.all([makeAuthority(folder, "ours"), makeAuthority(folder, "theirs")]);
    node = await ours.issue("node", "IP:127.0.0.1,DNS:gantry.test");
  });

  async function start(options: ServerOptions) {
    const server = await startServer({ clusterKey, ...node.files, ...options });
    const clients = new Clients(server.address, { tls: node.tls, connectTimeoutMs: 0 });
    onTestFinished(() => clients.close().then(() => server.close()));
    const who = (options: ConnectOptions) =>
      clients
        .connect(options)
        .access.whoAmI()
        .then(({ name }) => name, String);
    return { server, clients, who };
  }

  it("verifies the server, and says what is wrong", async () => {
    const { who } = await start({});
    const token = CLUSTER_KEY;
    expect(await who({ token, tls: { ca: ours.pem } })).toBe("(cluster key)");
    expect(await who({ token, tls: { ca: Buffer.from(ours.pem), serverName: "gantry.test" } })).toBe("(cluster key)");
    expect(await who({ token, tls: { ca: theirs.pem } })).toMatch(/certificate is not trusted/);
    expect(await who({ token, tls: true })).toMatch(/certificate is not trusted/);
    expect(await who({ token, tls: { ca: ours.pem, serverName: "other.test" } })).toMatch(
      /certificate is for another name/,
    );
    expect(await who({ token, tls: false })).toMatch(/--tls/);
    const plain = await start({ tlsCert: undefined, tlsKey: undefined, tlsCa: undefined });
    expect(await plain.who({ token })).toMatch(/does not speak TLS/);
    const elsewhere = await start((await ours.issue("elsewhere", "IP:127.0.0.2")).files);
    expect(await elsewhere.who({ token })).toMatch(/certificate is for another name/);
    expect(() => connect("127.0.0.1:1", { tls: { ca: ours.file } })).toThrow(/rather than its path/);
  });

  it("takes a client certificate for a principal only if it is signed and has been added", async () => {
    const { clients, who } = await start({});
    const { access } = clients.root;
    for (const name of ["shop", "mesh"])
      await access.createPrincipal({ name, rules: [{ right: "admin", topic: "*" }] });
    const [shop, forged, mesh, both] = await Promise.all([
      ours.issue("shop"),
      theirs.issue("shop"),
      ours.issue("pod", "URI:spiffe://test/mesh"),
      ours.issue("both", "DNS:shop,URI:spiffe://test/mesh"),
    ]);
    expect(await who({ tls: shop.tls })).toMatch(/"shop" names no principal/);
    const { id } = await access.addCertificate({ principal: "shop", certificateName: "shop" });
    await access.addCertificate({ principal: "mesh", certificateName: "spiffe://test/mesh" });
    await expect(access.addCertificate({ principal: "mesh", certificateName: "shop" })).rejects.toThrow(
      /already names/,
    );
    expect([await who({ tls: shop.tls }), await who({ tls: mesh.tls })]).toEqual(["shop", "mesh"]);
    expect(await who({ tls: { ...forged.tls, ca: ours.pem } })).toMatch(/needs a token or a client certificate/);
    expect(await who({ tls: both.tls })).toMatch(/several principals/);
    expect(await who({ tls: shop.tls, token: "wrong" })).toMatch(/token is wrong/);

    const consumer = clients.connect({ tls: shop.tls }).consume({ topic: "t", group: "g" }, () => undefined);
    const closed = outcome(consumer.closed);
    await consumer.ready;
    await access.revokeCredential(id);
    expect(await closed).toBe("UNAUTHENTICATED");
  });

  it("rejects clients without a certificate when told to, on every port", async () => {
    const { server, who } = await start({ tlsRequireClientCert: true, ...EVERY_PORT });
    const token = CLUSTER_KEY;
    expect(await who({ token })).toBe("(cluster key)");
    expect(await who({ token, tls: { ca: ours.pem } })).toMatch(/client certificate/);
    expect(await who({ token, tls: { ...(await theirs.issue("stranger")).tls, ca: ours.pem } })).toMatch(
      /client certificate/,
    );
    // A gRPC port speaks first, and the HTTP port answers anything. In TLS 1.3 a refusal comes after the handshake.
    const answers = (port: number, tls: object) =>
      new Promise((resolve) => {
        const socket = connectTls({ host: "127.0.0.1", port, ALPNProtocols: ["h2", "http/1.1"], ...tls });
        socket.on("data", () => resolve(Boolean(socket.destroy()))).on("close", () => resolve(false));
        socket
          .on("error", () => undefined)
          .on("secureConnect", () => socket.alpnProtocol === "h2" || socket.write("?\r\n"));
      });
    for (const port of portsOf(server))
      expect([await answers(port, node.tls), await answers(port, { ca: ours.pem })]).toEqual([true, false]);
  });

  it("guards the HTTP port with the same certificates and rules", async () => {
    const { server, clients } = await start({ http: "127.0.0.1:0" });
    const { id, token } = await clients.principal("web", { right: "consume", topic: "t" });
    await clients.root.admin.createTopic({ name: "t" });
    const post = async (call: string, body: object, authorization = "") => {
      const isStream = call === "Consumer/Read";
      const json = Buffer.from(JSON.stringify(body));
      const options = {
        method: "POST",
        ca: ours.pem,
        agent: false,
        headers: { "content-type": isStream ? "application/connect+json" : "application/json", authorization },
      };
      const [response] = await once(
        request(`${server.url}/api/gantry.v1.${call}`, options).end(isStream ? encodeEnvelope(0, json) : json),
        "response",
      );
      return response;
    };
    expect(await text(await post("Admin/ListTopics", {}))).toMatch(/UNAUTHENTICATED/);
    expect(await text(await post("Admin/DeleteTopic", { topic: "t" }, `Bearer ${token}`))).toMatch(/PERMISSION_DENIED/);
    // A stream's headers come with its first response.
    await clients.root.producer().send("t", { body: "first" });
    const following = await post("Consumer/Read", { topic: "t", follow: true }, `bearer ${token}`);
    await clients.root.access.revokeCredential(id);
    expect(await text(following)).toMatch(/has been revoked/);
    await expect(startServer({ http: "0.0.0.0:0" })).rejects.toThrow(/^--http .*--insecure/);
  });

  it("serves the old pair while a new one is half in place, and keeps open connections", async () => {
    const [old, next] = await Promise.all([ours.issue("old"), ours.issue("next")]);
    const logger = recordingLogger();
    const { server, clients } = await start({ ...old.files, logger, ...EVERY_PORT });
    const servedAt = async (port: number) => {
      const socket = connectTls({ host: "127.0.0.1", port, ca: ours.pem });
      await once(socket, "secureConnect");
      const name = socket.getPeerCertificate().subject.CN;
      socket.destroy();
      return name;
    };
    const served = async () => [...new Set(await Promise.all(portsOf(server).map(servedAt)))].join();
    const complaints = () => logger.lines.map(({ error }) => error).join();
    const errors: Error[] = [];
    const seen: string[] = [];
    await clients.root.consume(
      { topic: "t", group: "g", onError: (error) => void errors.push(error) },
      (message) => void seen.push(message.text()),
    ).ready;

    await writeFile(old.files.tlsCert, next.tls.cert.slice(0, 300));
    await expect.poll(complaints).toMatch(/not a whole certificate/);
    expect(await served()).toBe("old");
    await copyFile(next.files.tlsCert, old.files.tlsCert);
    await expect.poll(complaints).toMatch(/not the key of the certificate/);
    expect(await served()).toBe("old");
    await copyFile(next.files.tlsKey, old.files.tlsKey);
    await expect.poll(served).toBe("next");
    await clients.root.producer().send("t", { body: "after" });
    await expect.poll(() => seen).toEqual(["after"]);
    expect(errors).toEqual([]);
  });

  it("reads files however they were saved, and names the one that is wrong", async () => {
    const saved = async (name: string, content: string | Buffer) => {
      await writeFile(join(folder, name), content);
      return join(folder, name);
    };
    const windows = (text: string) => `\ufeff\r\n${text.replaceAll("\n", " \r\n")}`;
    const { who } = await start({
      tlsCert: await saved("cert", windows(node.tls.cert)),
      tlsKey: await saved("key", Buffer.from(windows(node.tls.key), "utf16le")),
      clusterKey: await saved("cluster", windows(`# production\n${CLUSTER_KEY}\n`)),
    });
    expect(await who({ token: CLUSTER_KEY })).toBe("(cluster key)");
    for (const [options, reason] of [
      [{ tlsKey: undefined }, /--tls-cert needs --tls-key/],
      [{ tlsCa: undefined, tlsRequireClientCert: true }, /needs --tls-ca/],
      [{ tlsKey: node.files.tlsCert }, /--tls-key: .* is not a private key/],
      [{ tlsCa: join(folder, "absent") }, /--tls-ca: .* does not exist/],
      [{ clusterKey: await saved("short", "hunter2") }, /--cluster-key: "[^"]*" is not a cluster key/],
      [{ clusterKey: join(folder, CLUSTER_KEY) }, /^--cluster-key takes the path of a file/],
      [{ tlsKey: node.tls.key }, /^--tls-key takes the path of a file/],
      [{ clusterKey: await saved("empty", "") }, /is not a cluster key/],
    ] as const) {
      await expect(start(options)).rejects.toThrow(reason);
    }
  });
});
