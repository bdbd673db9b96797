import { rm } from "node:fs/promises";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { type Server, startServer } from "../../../src/server/server.js";
import { Clients, makeAuthority, writeClusterKey } from "../security/harness.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { Driver, INSTALL_TIMEOUT_MS, LANGUAGES, NEEDS } from "./driver.js";
import { RawClient, SERVICE, signed } from "./raw-client.js";

const folder = await makeTemporaryDirectory();
const clusterKey = await writeClusterKey(folder);
afterAll(() => rm(folder, { recursive: true, force: true }));

/** A principal that may send to the topic and consume it, and an access key of its own. */
async function grant({ root }: Clients, name: string, topic: string) {
  await root.admin.createTopic({ name: topic });
  await root.access.createPrincipal({
    name,
    rules: [
      { right: "send", topic },
      { right: "consume", topic },
    ],
  });
  const { id, secret } = await root.access.createAccessKey({ principal: name });
  return { key: id, secret };
}

describe("access keys", () => {
  let server: Server;
  let clients: Clients;
  const opened: RawClient[] = [];

  function open(credentials?: { key: string; secret: string }) {
    opened.push(new RawClient(server.rocketmq!, credentials && signed(credentials)));
    return opened.at(-1)!;
  }

  beforeAll(async () => {
    server = await startServer({ rocketmq: "127.0.0.1:0", clusterKey });
    clients = new Clients(server.address);
  });

  afterAll(async () => {
    for (const client of opened) client.close();
    await clients.close();
    await server.close();
  });

  it("are needed for every call that does anything", async () => {
    const { key } = await grant(clients, "walker", "walked");
    for (const client of [open(), open({ key, secret: "wrong" }), open({ key: "unknown", secret: "wrong" })]) {
      for (const [method, { requestStream, responseStream }] of Object.entries(SERVICE)) {
        let reply;
        if (requestStream) [reply] = (await client.telemetry({ publishing: {} })).frames;
        else if (responseStream) [reply] = await client.stream(method, {}).toArray();
        else reply = await client.call(method, {});
        expect(reply.status.code, method).toBe(/Offset|Pull|Lite/.test(method) ? "NOT_IMPLEMENTED" : "UNAUTHORIZED");
      }
    }
  });

  it("bring their principal's rules, and no other's messages or transactions", async () => {
    const [ann, bob] = [open(await grant(clients, "ann", "anns")), open(await grant(clients, "bob", "bobs"))];
    await ann.send("anns", "A");
    const { transactionId } = (await ann.send("anns", "B", { messageType: "TRANSACTION" })).entries[0];
    const { messages } = await ann.receive("anns");
    const refusals = [
      await bob.call("QueryRoute", { topic: { name: "anns" } }),
      await bob.send("anns", "C"),
      await bob.receive("anns"),
    ];
    expect(refusals.map(({ status }) => status.code)).toEqual(Array(3).fill("FORBIDDEN"));
    const commit = { transactionId, resolution: "COMMIT" };
    expect((await bob.ack(...messages)).status.code).not.toBe("OK");
    expect((await bob.call("EndTransaction", commit)).status.code).not.toBe("OK");
    // Both clients have the same id.
    await bob.call("NotifyClientTermination", {});
    expect((await ann.ack(...messages)).status.code).toBe("OK");
    expect((await ann.call("EndTransaction", commit)).status.code).toBe("OK");
  });

  it("stop working when they are revoked, also on open streams", async () => {
    const credentials = await grant(clients, "leaver", "left");
    const client = open(credentials);
    const { frames } = await client.telemetry({ publishing: { topics: [{ name: "left" }] } });
    const poll = client.receive("left");
    const members = async () =>
      (await clients.root.admin.describeGroup({ topic: "left", name: "workers" })).status.members;
    await expect.poll(members).toHaveLength(1);
    await clients.root.access.revokeCredential(credentials.key);
    expect((await poll).messages).toEqual([]);
    await expect.poll(() => frames.at(-1).status.code).toBe("UNAUTHORIZED");
    expect((await client.send("left", "A")).status.code).toBe("UNAUTHORIZED");
  });
});

describeWith(["openssl", ...LANGUAGES.flatMap((language) => NEEDS[language])], "with TLS and access keys", () => {
  let server: Server;
  let clients: Clients;
  let drivers: Driver[] = [];

  beforeAll(async () => {
    const authority = await makeAuthority(folder, "authority");
    const { tlsCert, tlsKey } = (await authority.issue("server", "DNS:localhost,IP:127.0.0.1")).files;
    server = await startServer({ rocketmq: "127.0.0.1:0", clusterKey, tlsCert, tlsKey });
    clients = new Clients(server.address, { tls: { ca: authority.pem } });
    drivers = await Promise.all(LANGUAGES.map((language) => Driver.start(language, authority.file)));
  }, INSTALL_TIMEOUT_MS);

  afterAll(async () => {
    await Promise.all(drivers.map((driver) => driver.stop()));
    await clients?.close();
    await server?.close();
  });

  it.concurrent.for(LANGUAGES)(
    "the %s client works with its key, and not with a wrong secret",
    async (language, { expect }) => {
      const driver = drivers[LANGUAGES.indexOf(language)]!;
      // Node checks the certificate against a name only.
      const endpoints = server.rocketmq!.replace("127.0.0.1", language === "node" ? "localhost" : "$&");
      const options = { endpoints, topic: language, tls: true, ...(await grant(clients, language, language)) };
      const impostor = driver.open("producer", { ...options, secret: "wrong" });
      const [producer, consumer] = await Promise.all([
        driver.open("producer", options),
        driver.open("simple", options),
        expect(impostor.then((client) => client.send("forged"))).rejects.toThrow(
          // These two hide the reason.
          language === "node" || language === "python" ? /fetch topic|startup/i : /UNAUTHENTICATED/,
        ),
      ]);
      const { id } = await producer.send("signed");
      expect(await consumer.take(1)).toMatchObject([{ id, body: "signed" }]);
    },
  );

  it("rejects plaintext", async () => {
    const client = new RawClient(server.rocketmq!);
    await expect(client.call("Heartbeat", {})).rejects.toThrow(/UNAVAILABLE/);
    client.close();
  });
});
