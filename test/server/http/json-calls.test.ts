import { rm } from "node:fs/promises";
import { type IncomingMessage, request } from "node:http";
import { request as secureRequest } from "node:https";
import { text } from "node:stream/consumers";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { type Server, startServer } from "../../../src/server/server.js";
import { Clients, collect, makeAuthority, writeClusterKey, CLUSTER_KEY } from "../security/harness.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";

let [folder, server, clients] = [] as unknown as [string, Server, Clients];

beforeAll(async () => {
  folder = await makeTemporaryDirectory();
  server = await startServer({ http: "127.0.0.1:0", clusterKey: await writeClusterKey(folder) });
  clients = new Clients(server.address);
  await clients.root.admin.createTopic({ name: "orders", queues: 1 });
});

afterAll(async () => {
  await clients.close();
  await server.close();
  await rm(folder, { recursive: true });
});

function open(method: string, body: object | string, extra = {}, { url = server.url!, ...tls } = {}) {
  const headers = { "content-type": "application/json", authorization: `Bearer ${CLUSTER_KEY}`, ...extra };
  return new Promise<IncomingMessage>((resolve, reject) => {
    const send = url.startsWith("https") ? secureRequest : request;
    send(`${url}/api/gantry.v1.${method}`, { method: "POST", headers, agent: false, ...tls }, resolve)
      .on("error", reject)
      .end(typeof body === "string" ? body : JSON.stringify(body));
  });
}

async function post(...parameters: Parameters<typeof open>) {
  const response = await open(...parameters);
  return { status: response.statusCode, ...JSON.parse(await text(response)) };
}

it("sends in JSON, also the largest body", async () => {
  const body = Buffer.alloc(4_000_000, 0xfe).toString("base64");
  const sent = await post("Producer/Send", { topic: "large", messages: [{ body }] });
  expect(sent).toMatchObject({ status: 200, results: [{ offset: "0" }] });
  const [stored] = await collect(clients.root.read({ topic: "large" }));
  expect(Buffer.from(stored!.body).toString("base64") === body).toBe(true);
});

it("takes every spelling of base64, and refuses what is none", async () => {
  const messages = [{ body: "+/8=" }, {}, { body: "-_8" }, { body: "" }, { body: "+/\n8=" }, { body: "YQ==" }];
  expect(await post("Producer/Send", { topic: "orders", messages })).toMatchObject({ status: 200 });
  const stored = await collect(clients.root.read({ topic: "orders" }));
  expect(stored.map(({ body }) => Buffer.from(body).toString("hex"))).toEqual(["fbff", "", "fbff", "", "fbff", "61"]);
  for (const wrong of [{ body: "YQ*=" }, { body: 5 }, null, "YQ=="])
    expect(await post("Producer/Send", { topic: "orders", messages: [wrong] })).toMatchObject({ status: 400 });
});

it.each(['\\"', "\\\\", "a"])(
  "counts the values of a large request, and no comma in a text that ends in %s",
  async (end) => {
    for (const padding of [0, 31, 100]) {
      const name = `"${"x".repeat(padding)}${end}"`;
      const inText = await post("Admin/ListTopics", `{"other":[${name},"${",".repeat(500_000)}"]}`);
      expect(inText.message).not.toContain("JSON values");
      const many = await post("Admin/ListTopics", `{"other":[${name}${",0".repeat(500_000)}]}`);
      expect(many.message).toContain("JSON values");
    }
  },
);

it.each([
  { what: "a byte order mark", body: "\uFEFF{}\r\n", status: 200 },
  { what: "no body", body: "", status: 200 },
  { what: "localhost", headers: { host: "localhost:1", origin: "http://localhost:1" }, status: 200 },
  { what: "another charset's name", headers: { "content-type": "Application/JSON;charset=UTF8" }, status: 200 },
  { what: "an unknown compression", headers: { "content-encoding": "br" }, status: 400, says: /compression "br"/ },
  { what: "countless values", body: `[${"{},".repeat(1e6)}{}]`, status: 400, says: /JSON values/ },
  { what: "broken JSON", body: "{", status: 400, says: /not a ListGroupsRequest/ },
  { what: "an unknown field", body: { topik: "a" }, status: 400, says: /topik/ },
  { what: "a missing topic", body: { topic: "nope" }, status: 404, says: /does not exist/ },
  { what: "too large a body", body: "", headers: { "content-length": 7_000_000 }, status: 400, says: /body/ },
  { what: "a form's type", headers: { "content-type": "text/plain" }, status: 400, says: /text\/plain/ },
  { what: "another name", headers: { host: "shop.example" }, status: 403, says: /shop\.example/ },
  { what: "a name like loopback", headers: { host: "127.0.0.1.example" }, status: 403, says: /name/ },
  { what: "another port's page", headers: { origin: "http://127.0.0.1:1" }, status: 403, says: /may not call/ },
  { what: "a page with no origin", headers: { origin: "null" }, status: 403, says: /may not call/ },
  { what: "no token", headers: { authorization: "" }, status: 401, says: /./ },
  { what: "a token with an accent", headers: { authorization: "Bearer é" }, status: 401, says: /./ },
])("answers $what with $status", async ({ body = {}, headers, status, says = /^$/ }) => {
  const answer = await post("Admin/ListGroups", body, headers);
  expect([answer.status, answer.error?.reason ?? ""]).toEqual([status, expect.stringMatching(says)]);
});

it("has no route to the calls between nodes", async () => {
  const headers = { "content-type": "application/json" };
  const response = await fetch(`${server.url}/api/gantry.peer.v1.Registry/Session`, { method: "POST", headers });
  expect(response.status).toBe(404);
});

it("gives a failure both as Connect's error and as a plain object", async () => {
  expect(await post("Admin/DescribeTopic", { topic: "nope" })).toMatchObject({
    code: "not_found",
    details: [{ type: "gantry.v1.Error" }],
    error: { code: "TOPIC_NOT_FOUND", hint: expect.any(String), retryable: false, outcomeUnknown: false },
  });
});

it("accepts an unknown field from a generated client, which may be newer", async () => {
  expect(await post("Admin/ListGroups", { newer: 1 }, { "connect-protocol-version": "1" })).toEqual({ status: 200 });
});

it.each([
  ["Consumer/Read", 400, /Connect or gRPC-Web client/],
  ["Producer/SendStream", 404, /gRPC port/],
])("says how to call %s instead", async (method, status, hint) => {
  expect(await post(method, {})).toMatchObject({ status, error: { hint: expect.stringMatching(hint) } });
});

it("lets a listed origin call the API and nothing else, under a known name only", async () => {
  const origin = "https://shop.example";
  const listed = await startServer({ http: "127.0.0.1:0", httpOrigins: [`${origin}:443`] });
  onTestFinished(listed.close);
  const answer = async (headers: object) => {
    const response = await open("Admin/ListTopics", {}, headers, { url: listed.url });
    return [response.resume().statusCode, response.headers["access-control-allow-origin"]];
  };
  expect(await answer({ origin })).toEqual([200, origin]);
  expect(await answer({ origin, host: "other.example" })).toEqual([403, origin]);
  for (const other of ["http://shop.example", "https://shop.example.test", "https://a.shop.example"]) {
    expect(await answer({ origin: other })).toEqual([403, undefined]);
  }
  expect((await fetch(`${listed.url}/metrics`, { headers: { origin } })).status).toBe(403);
});

it.each(["*", "null", "shop.example", "https://*.example", "https://shop.example/app"])(
  "does not take %s for an origin",
  async (origin) => {
    await expect(startServer({ httpOrigins: [origin] })).rejects.toThrow(/httpOrigins.*an origin/);
  },
);

it("does not open beyond loopback without authentication", async () => {
  await expect(startServer({ http: "0.0.0.0:0" })).rejects.toThrow(/--http 0\.0\.0\.0:0 would let anyone/);
});

describeWith(["openssl"], "with TLS", () => {
  it("serves HTTPS, and knows a caller by its certificate", async () => {
    const authority = await makeAuthority(folder, "ca");
    const [node, alice] = [await authority.issue("node"), await authority.issue("alice")];
    const secure = await startServer({ ...node.files, http: "127.0.0.1:0", clusterKey: await writeClusterKey(folder) });
    onTestFinished(secure.close);
    const where = { url: secure.url, ca: authority.pem };
    const principal = { name: "alice", rules: [{ right: "RIGHT_INSPECT", cluster: true }] };
    expect(await post("Access/CreatePrincipal", principal, {}, where)).toMatchObject({ status: 200 });
    const credential = { principal: "alice", kind: "CREDENTIAL_KIND_CERTIFICATE", certificateName: "alice" };
    expect(await post("Access/CreateCredential", credential, {}, where)).toMatchObject({ status: 200 });
    const noToken = { authorization: "" };
    expect(await post("Admin/ListTopics", {}, noToken, where)).toMatchObject({ status: 401 });
    expect(await post("Admin/ListTopics", {}, noToken, { ...where, ...alice.tls })).toMatchObject({ status: 200 });
  });
});

it("requests that wait for replies hold up no other call", async () => {
  await clients.root.admin.createTopic({ name: "quotes", queues: 1 });
  const requests = Array.from({ length: 65 }, () => post("Producer/Request", { topic: "quotes", message: {} }));
  expect(await Promise.race(requests)).toMatchObject({ status: 429 });
  expect(await post("Consumer/Ack", {})).toMatchObject({ status: 200 });
  await clients.root.admin.deleteTopic("quotes");
  await Promise.all(requests);
});
