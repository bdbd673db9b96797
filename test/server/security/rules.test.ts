import crypto from "node:crypto";
import { readdir, readFile, rm, stat, writeFile } from "node:fs/promises";
import { syncBuiltinESMExports } from "node:module";
import { join } from "node:path";
import { afterAll, expect, it, onTestFinished, vi } from "vitest";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { AccessControl } from "../../../src/server/api/access/access-control.js";
import { startServer } from "../../../src/server/server.js";
import type { Rule } from "../../../src/client/index.js";
import { LIMITS } from "../../../src/common/model/limits.js";
import { readMetadataFile } from "../../../src/cluster/nameserver/store/file-store.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { Clients, CLUSTER_KEY, collect, outcome, recordingLogger, writeClusterKey } from "./harness.js";

const folder = await makeTemporaryDirectory();
const clusterKey = await writeClusterKey(folder);
const logger = recordingLogger();
const server = await startServer({ clusterKey, logger, data: join(folder, "data") });
const clients = new Clients(server.address);
const { admin, access } = clients.root;
afterAll(async () => {
  await clients.close();
  await server.close();
  await rm(folder, { recursive: true });
});

for (const name of ["orders", "orders.eu", "orders2", "payroll"]) await admin.createTopic({ name, queues: 1 });
const DENIED = "PERMISSION_DENIED";

it("tells a name from a prefix", async () => {
  const sendEverywhere = async (name: string, topic: string) => {
    const producer = (await clients.principal(name, { right: "send", topic })).client.producer();
    return Promise.all(
      ["orders", "orders.eu", "orders2", "Orders"].map((to) => outcome(producer.send(to, { body: "x" }))),
    );
  };
  expect(await sendEverywhere("by-name", "orders")).toEqual(["OK", DENIED, DENIED, DENIED]);
  expect(await sendEverywhere("by-prefix", "orders.*")).toEqual([DENIED, "OK", DENIED, DENIED]);
});

it("keeps a rule for groups to those groups", async () => {
  const { client } = await clients.principal("team", { right: "admin", topic: "orders", group: "team-*" });
  expect(await outcome(client.admin.createGroup({ topic: "orders", name: "team-a" }))).toBe("OK");
  expect(await outcome(client.admin.createGroup({ topic: "orders", name: "other" }))).toBe(DENIED);
  expect(await outcome(client.consume({ topic: "orders", group: "other" }, () => undefined).closed)).toBe(DENIED);
  expect(await outcome(client.admin.deleteTopic("orders"))).toBe(DENIED);
  expect(await outcome(client.producer().send("orders", { body: "x" }))).toBe(DENIED);
});

it("lists only what the caller may see, page after page", async () => {
  for (const topic of ["orders2", "payroll"]) {
    for (const name of ["mine", "theirs"]) await admin.createGroup({ topic, name });
    await clients.root
      .producer({ transactionGroup: "t", checkTransaction: () => "unknown" })
      .prepare(topic, { body: "x" });
  }
  const rules: Rule[] = [
    { right: "consume", topic: "orders2", group: "mine" },
    { right: "send", topic: "orders" },
  ];
  const { client, token } = await clients.principal("lister", ...rules);
  expect((await collect(client.admin.listTopics())).map(({ name }) => name)).toEqual(["orders", "orders2"]);
  expect(await collect(client.admin.listGroups())).toMatchObject([{ topic: "orders2", name: "mine" }]);
  expect(await collect(client.admin.listTransactions())).toMatchObject([{ topic: "orders2" }]);
  const channel = openChannel(server.address, { token });
  const page = await channel.unary(Admin.method.listTopics, { pageSize: 1 }).finally(() => channel.close());
  expect(page.nextPageToken).toMatch(/orders2$/);
  expect(await client.access.whoAmI()).toEqual({ name: "lister", rules });
});

it("creates a topic on its first use only for its administrator, and a group for its consumer", async () => {
  const rules: Rule[] = [
    { right: "send", topic: "new.*" },
    { right: "consume", topic: "new.*", group: "g" },
  ];
  const { client } = await clients.principal("user", ...rules);
  await expect(client.producer().send("new.a", { body: "x" })).rejects.toThrow(/does not exist.*may not create it/);
  expect(await outcome(client.consume({ topic: "new.a", group: "g" }, () => undefined).closed)).toBe(DENIED);
  expect(await outcome(collect(client.read({ topic: "new.a" })))).toMatch(/DENIED|TOPIC_NOT_FOUND/);
  expect(await outcome(admin.describeTopic("new.a"))).toBe("TOPIC_NOT_FOUND");

  await (
    await clients.principal("owner", { right: "admin", topic: "new.*" })
  ).client
    .producer()
    .send("new.a", { body: "x" });
  await client.consume({ topic: "new.a", group: "g" }, () => undefined).ready;
  expect(logger.lines).toContainEqual(expect.objectContaining({ topic: "new.a", group: "g", principal: "user" }));
});

it("ends just the streams that lose their right or their credential", async () => {
  const rules = ["orders", "orders2"].map((topic): Rule => ({ right: "consume", topic }));
  const first = await clients.principal("reader", ...rules);
  const second = clients.connect({ token: (await access.createToken({ principal: "reader" })).token });
  const seen: string[] = [];
  const pull = (client: typeof second, topic: string, group: string) =>
    client.consume({ topic, group, from: "latest" }, (message) => void seen.push(`${group} ${message.text()}`));
  const pulls = [pull(first.client, "orders2", "a"), pull(first.client, "orders", "b"), pull(second, "orders", "c")];
  const ends = pulls.map(({ closed }) => outcome(closed));
  await Promise.all(pulls.map(({ ready }) => ready));
  await clients.root.producer().send("orders2", { body: "x" });
  const following = first.client.read({ topic: "orders2", follow: true });
  await following.next();

  await access.updatePrincipal({ name: "reader", revoke: [rules[1]!] });
  expect([await ends[0], await outcome(collect(following))]).toEqual([DENIED, DENIED]);
  await access.revokeCredential(first.id);
  expect(await ends[1]).toBe("UNAUTHENTICATED");
  await clients.root.producer().send("orders", { body: "later" });
  await expect.poll(() => seen.filter((line) => line.endsWith("later"))).toEqual(["c later"]);
  await access.deletePrincipal("reader");
  expect(await ends[2]).toBe("UNAUTHENTICATED");
});

it("tells the truth about each send that a revocation cuts across", async () => {
  await admin.createTopic({ name: "cut", queues: 1 });
  const { client, id } = await clients.principal("cut", { right: "send", topic: "cut" });
  const producer = client.producer();
  let stored = 0;
  const sendUntilRefused = async () => {
    for (;;) await producer.send("cut", { body: "x" }).then(() => stored++);
  };
  const senders = Array.from({ length: 20 }, () => sendUntilRefused().catch((error) => error));
  await expect.poll(() => stored).toBeGreaterThan(40);
  await access.revokeCredential(id);
  const errors = await Promise.all(senders);
  expect(new Set(errors.map(({ code }) => code))).toEqual(new Set(["UNAUTHENTICATED"]));
  const extra = (await collect(clients.root.read({ topic: "cut" }))).length - stored;
  expect(extra).toBeGreaterThanOrEqual(0);
  expect(extra).toBeLessThanOrEqual(errors.filter(({ outcomeUnknown }) => outcomeUnknown).length);
});

it.each<[Rule, RegExp]>([
  [{ right: "admin" }, /rules.topic: it is missing/],
  [{ right: "send", topic: "*.eu" }, /not a name or a prefix/],
  [{ right: "send", topic: "a", group: "g" }, /nothing to do with groups/],
  [{ right: "consume", topic: "a", group: "" }, /Leave it out for every group/],
  [{ right: "admin", topic: "a", cluster: true }, /no topic or group/],
])("refuses the rule %j", async (rule, reason) => {
  await expect(access.createPrincipal({ name: "bad", rules: [rule] })).rejects.toThrow(reason);
});

it("refuses what would mislead an operator, or pass a limit", async () => {
  const rules: Rule[] = [{ right: "send", topic: "a*" }];
  await access.createPrincipal({ name: "twice", rules });
  expect(await outcome(access.createPrincipal({ name: "twice", rules }))).toBe("OK");
  expect(await outcome(access.createPrincipal({ name: "twice" }))).toBe("PRINCIPAL_EXISTS");
  await expect(access.updatePrincipal({ name: "twice", revoke: [{ right: "send", topic: "ab" }] })).rejects.toThrow(
    /has no rule/,
  );
  expect(await outcome(access.createPrincipal({ name: "(cluster key)" }))).toBe("INVALID_ARGUMENT");
  const grant = Array.from({ length: LIMITS.rulesPerPrincipal }, (_, n): Rule => ({ right: "send", topic: `t${n}` }));
  expect(await outcome(access.updatePrincipal({ name: "twice", grant }))).toBe("LIMIT_EXCEEDED");
  const tokens = Array.from({ length: LIMITS.credentialsPerPrincipal + 1 }, () =>
    outcome(access.createToken({ principal: "twice" })),
  );
  expect((await Promise.all(tokens)).filter((code) => code !== "OK")).toEqual(["LIMIT_EXCEEDED"]);
});

it("logs admin changes with their principal, and never logs, stores or repeats a token", async () => {
  const { client, token, id } = await clients.principal("ops", { right: "admin", cluster: true });
  await client.admin.createTopic({ name: "audited" });
  const key = await client.access.createAccessKey({ principal: "ops" });
  const metadata = await readFile(join(server.data, "metadata"), "latin1");
  const said = [
    await client.access.describePrincipal("ops"),
    await clients
      .connect({ token: `${token}0` })
      .access.whoAmI()
      .catch(String),
    await clients.connect({ token: key.secret }).access.whoAmI().catch(String),
    await access.revokeCredential(key.secret).catch(String),
    await access.revokeCredential(CLUSTER_KEY).catch(String),
    await access.revokeCredential(token),
  ];
  expect(said.at(-1)).toMatchObject({ id });
  expect(logger.lines).toContainEqual(
    expect.objectContaining({
      principal: "ops",
      credential: id,
      operation: "topics.create",
      outcome: "OK",
      request: expect.stringContaining("audited"),
    }),
  );
  expect(logger.lines).toContainEqual(
    expect.objectContaining({ operation: "principals.revokeCredential", subject: id }),
  );
  const tokenSecret = token.slice(-48);
  for (const secret of [tokenSecret, key.secret, CLUSTER_KEY])
    expect(JSON.stringify([said, logger.lines])).not.toContain(secret);
  expect([id, tokenSecret, CLUSTER_KEY].map((text) => metadata.includes(text))).toEqual([true, false, false]);
});

it("compares a token's hash in constant time", async () => {
  const { token } = await clients.principal("timed");
  const compare = vi.spyOn(crypto, "timingSafeEqual");
  syncBuiltinESMExports();
  onTestFinished(() => (compare.mockRestore(), syncBuiltinESMExports()));
  const wrong = token.slice(0, -48) + "0".repeat(48);
  expect(await outcome(clients.connect({ token: wrong }).access.whoAmI())).toBe("UNAUTHENTICATED");
  const hashes = [token, wrong].map((text) => crypto.createHash("sha256").update(text).digest("hex"));
  expect(
    compare.mock.calls.map((pair) => pair.map((hash) => Buffer.from(hash as Buffer).toString("hex"))),
  ).toContainEqual(hashes);
});

it("consults the rules as often for a thousand messages as for one", async () => {
  await admin.createTopic({ name: "bulk", queues: 1 });
  const { token } = await clients.principal("bulk", { right: "send", topic: "bulk" });
  const channel = openChannel(server.address, { token });
  const consulted = vi.spyOn(AccessControl.prototype, "rulesOf");
  for (const length of [1, 1000]) {
    consulted.mockClear();
    await channel.unary(Producer.method.send, { topic: "bulk", messages: Array.from({ length }, () => ({})) });
    expect(consulted.mock.calls.filter(([{ name }]) => name === "bulk")).toHaveLength(1);
  }
  consulted.mockRestore();
  channel.close();
});

it("brings no revoked token back, wherever the metadata file is cut", async () => {
  const { id } = await clients.principal("former");
  await access.revokeCredential(id);
  await admin.createTopic({ name: "after-revoking" });
  const bytes = await readFile(join(server.data, "metadata"));
  for (let length = bytes.length; length > bytes.length - 1000; length -= 19) {
    await writeFile(join(folder, "cut"), bytes.subarray(0, length));
    const record = (await readMetadataFile(nodeDisk, join(folder, "cut")))!.entries.get("principals/former");
    if (length === bytes.length) expect(record).toBeDefined();
    expect(Buffer.from(record?.value ?? []).includes(id)).toBe(false);
  }
});

it("keeps every file and folder private to its owner", async () => {
  const names = ["", ...(await readdir(server.data, { recursive: true }))];
  expect(names.length).toBeGreaterThan(5);
  for (const name of names) expect((await stat(join(server.data, name))).mode & 0o077, name).toBe(0);
});

it("stays shut when its key or its metadata is lost, and lets the key's holder back in", async () => {
  const options = { data: join(folder, "lossy"), clusterKey };
  const running = async <Result>(given: object, use: (made: Clients) => Promise<Result>) => {
    const started = await startServer({ ...options, ...given });
    const made = new Clients(started.address);
    return use(made).finally(() => made.close().then(() => started.close()));
  };
  const { token } = await running({}, async (made) => {
    await made.root.producer().send("kept", { body: "x" });
    return made.principal("app", { right: "consume", topic: "kept" });
  });
  const read = (made: Clients, token?: string) => outcome(collect(made.connect({ token }).read({ topic: "kept" })));
  await expect(startServer({ data: options.data })).rejects.toThrow(/has principals, but authentication is off/);
  expect(
    await running({ clusterKey: join(folder, "new.key") }, async (made) => [
      await read(made, CLUSTER_KEY),
      await read(made, token),
    ]),
  ).toEqual(["UNAUTHENTICATED", "OK"]);
  expect((await stat(join(folder, "new.key"))).mode & 0o077).toBe(0);

  await rm(join(options.data, "metadata"));
  await running({}, async (made) => {
    expect([await read(made), await read(made, token)]).toEqual(["UNAUTHENTICATED", "UNAUTHENTICATED"]);
    expect(await read(made, (await made.principal("app", { right: "consume", topic: "kept" })).token)).toBe("OK");
  });
});

it("keeps no principals while authentication is off, and then listens on loopback only", async () => {
  for (const listen of ["0.0.0.0:0", "[::]:0", "[::ffff:0.0.0.0]:0"])
    await expect(startServer({ listen })).rejects.toThrow(/--insecure/);
  const open = await startServer({ listen: "localhost:0" });
  const made = new Clients(open.address);
  await expect(made.root.access.createPrincipal({ name: "a" })).rejects.toThrow(/authentication off/);
  expect((await made.root.access.whoAmI()).name).toBe("anonymous");
  await made.close();
  await open.close();
});

it("audits topics and groups that their first use made, once each, and no dry run", async () => {
  const { client } = await clients.principal(
    "pioneer",
    { right: "admin", topic: "new-*" },
    { right: "send", topic: "new-*" },
    { right: "consume", topic: "new-*" },
  );
  const producer = client.producer();
  await Promise.all(["a", "b"].map((body) => producer.send("new-sent", { body })));
  await client.consume({ topic: "new-pulled", group: "joined" }, () => undefined).ready;
  await client.admin.createGroup({ topic: "new-named", name: "made" });
  await client.admin.seekGroup({ topic: "new-named", name: "made", to: "latest", dryRun: true });
  await client.admin.seekGroup({ topic: "new-named", name: "made", to: "latest" });
  const changes = (logger.lines as Record<string, unknown>[]).filter(
    (line) => line.audit && line.principal === "pioneer",
  );
  expect(changes.map(({ operation, request }) => `${operation} ${request}`)).toEqual(
    [
      /^topics.create .*new-sent.*"firstUse":true/,
      /^topics.create .*new-pulled.*"firstUse":true/,
      /^groups.create .*joined.*"firstUse":true/,
      /^topics.create .*new-named.*"firstUse":true/,
      /^groups.create .*made/,
      /^groups.seek .*"dryRun":false/,
    ].map((pattern) => expect.stringMatching(pattern)),
  );
});

it("needs the right to every topic of an atomic step, at its start and at its commit", async () => {
  for (const name of ["step.in", "step.out", "step-secret"]) await admin.createTopic({ name, queues: 1 });
  const rules: Rule[] = [
    { right: "consume", topic: "step.in" },
    { right: "send", topic: "step.*" },
  ];
  const { client } = await clients.principal("stepper", ...rules);
  const producer = client.producer({ transactionGroup: "steps" });
  const messagesTo = (...topics: string[]) => topics.map((topic) => ({ topic, body: "x" }));
  expect(await outcome(producer.prepareAll(messagesTo("step.out", "step-secret")))).toBe(DENIED);
  const { id } = await producer.prepareAll(messagesTo("step.in", "step.out"));
  const partial = (await clients.principal("half-admin", { right: "admin", topic: "step.in" })).client.admin;
  expect(await collect(partial.listTransactions())).toMatchObject([{ id, others: { messages: 1, topics: [] } }]);
  expect(await outcome(partial.commitTransaction(id))).toBe(DENIED);
  expect(await outcome(client.admin.commitTransaction(id))).toBe("OK");

  const stream = client.messages({ topic: "step.in", group: "steps", limit: 1 });
  for await (const message of stream) {
    for (const topic of ["step.out", "step-secret"]) message.emit(topic, { body: "emitted" });
    expect(await outcome(message.ack())).toBe(DENIED);
  }
  const stored = async (topic: string) => (await collect(clients.root.read({ topic }))).map((one) => one.text());
  expect([await stored("step.out"), await stored("step-secret")]).toEqual([["x"], []]);
});
