// Holds every call in the descriptors to its row in RPC_RULES, over a real socket.
import { rm } from "node:fs/promises";
import type { DescMessage, DescMethod, DescService } from "@bufbuild/protobuf";
import { afterAll, expect, it } from "vitest";
import { Code, MessagingService } from "../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { SendStreamResponseSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { startServer } from "../../../src/server/server.js";
import type { Right } from "../../../src/client/index.js";
import { RPC_RULES, ruleOf } from "../../../src/server/grpc/rpc-rules.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { decode, encode, methodPath } from "../../../src/common/rpc/codec.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { Clients, CLUSTER_KEY, outcome, recordingLogger, writeClusterKey } from "./harness.js";

/** Gantry only calls etcd. The gateway's calls are signed with access keys, and are walked last. */
const ELSEWHERE = /^(etcdserverpb|apache\.rocketmq)\./;

const methods = Object.values<object>(import.meta.glob("../../../gen/**/*_pb.ts", { eager: true }))
  .flatMap((module) => Object.values(module))
  .filter((value): value is DescService => value?.kind === "service" && !ELSEWHERE.test(value.typeName))
  .flatMap((service) => service.methods);

const folder = await makeTemporaryDirectory();
const logger = recordingLogger();
const server = await startServer({
  clusterKey: await writeClusterKey(folder),
  autoCreateTopics: false,
  rocketmq: "127.0.0.1:0",
  logger,
});
const clients = new Clients(server.address);
afterAll(async () => {
  await clients.close();
  await server.close();
  await rm(folder, { recursive: true });
});

const RIGHTS: Right[] = ["inspect", "send", "consume", "admin"];
const tokens: Record<string, string> = {};
for (const [name, ...rules] of [
  ["nobody"],
  ["elsewhere", { right: "admin", topic: "other*" }],
  ["all-topics", { right: "admin", topic: "*" }],
  ["cluster inspect", { right: "inspect", cluster: true }],
  ["cluster admin", { right: "admin", cluster: true }],
  ...RIGHTS.map((right) => [right, { right, topic: "orders" }]),
] as [string, ...never[]][]) {
  tokens[name] = (await clients.principal(name.replace(" ", "-"), ...rules)).token;
}

/** Names the topic and a group wherever the request has room for them. */
function requestFor(input: DescMessage): Record<string, unknown> {
  const request: Record<string, unknown> = {};
  for (const { name, message } of input.fields) {
    if (name === "topic") request.topic = message ? { name: "orders" } : "orders";
    if (name === "group") request.group = message ? { topic: "orders", name: "billing" } : "billing";
    if (name === "messages") request.messages = [{ body: new Uint8Array(1) }];
  }
  return request;
}

/** The code with which the call ends, or "OK" at its first response. */
async function attempt(method: DescMethod, token: string | undefined): Promise<string> {
  const channel = openChannel(server.address, { token });
  const request = encode(method.input, requestFor(method.input));
  try {
    if (method.methodKind === "unary") return await outcome(channel.unaryRaw(method, request));
    return await new Promise((resolve) => {
      const listener = {
        message: (bytes: Buffer) =>
          resolve((method.name === "SendStream" && decode(SendStreamResponseSchema, bytes).error?.code) || "OK"),
        end: (error?: { code: string }) => resolve(error?.code ?? "OK"),
      };
      if (method.methodKind === "server_streaming") return void channel.serverStreamRaw(method, request, listener);
      const stream = channel.duplexRaw(method, listener);
      stream.write(request);
      stream.end();
    });
  } finally {
    channel.close();
  }
}

const REFUSED = /UNAUTHENTICATED|PERMISSION_DENIED/;

it("has no row for a call that does not exist", () => {
  const rows = Object.entries(RPC_RULES).flatMap(([service, calls]) =>
    Object.keys(calls).map((call) => `/${service}/${call}`),
  );
  expect(methods.map(methodPath)).toEqual(expect.arrayContaining(rows));
});

it.each(methods.map((method) => [methodPath(method), method] as const))("%s keeps to its rule", async (_, method) => {
  const rule = ruleOf(method)!;
  expect(rule, "Give it a row in src/server/grpc/rpc-rules.ts").toBeDefined();
  if (rule === "open") return expect(await attempt(method, undefined)).toBe("OK");

  const nearMiss = tokens["cluster admin"]!.replace(/.$/, (last) => (last === "0" ? "1" : "0"));
  for (const token of [undefined, nearMiss]) expect(await attempt(method, token)).toBe("UNAUTHENTICATED");
  if (rule === "principal") return expect(await attempt(method, tokens.nobody)).toBe("OK");
  if (rule === "node") {
    expect(await attempt(method, tokens["cluster admin"])).toBe("UNAUTHENTICATED");
    return expect(await attempt(method, CLUSTER_KEY)).not.toBe("UNAUTHENTICATED");
  }

  const lesser = rule === "inspect" ? [] : RIGHTS.filter((right) => right !== rule && right !== "admin");
  const refused: string[] = ["nobody", ...lesser];
  if (!rule.endsWith("inspect")) refused.push("cluster inspect");
  if (rule.startsWith("cluster")) refused.push("all-topics");
  if (JSON.stringify(requestFor(method.input)).includes("orders")) refused.push("elsewhere");
  for (const name of refused) expect(await attempt(method, tokens[name]), name).toBe("PERMISSION_DENIED");

  logger.lines.length = 0;
  expect(await attempt(method, tokens[rule])).not.toMatch(REFUSED);
  if (!rule.endsWith("admin") || /^(List|Describe)/.test(method.name)) return;
  const logged = expect.objectContaining({ audit: true, principal: rule.replace(" ", "-") });
  await expect.poll(() => logger.lines, { message: "Its operation belongs in createApi" }).toContainEqual(logged);
});

/** These are refused to everybody. */
const UNSUPPORTED = ["PullMessage", "GetOffset", "QueryOffset", "UpdateOffset", "SyncLiteSubscription"];

it.each(MessagingService.methods.map((method) => [method.name, method] as const))(
  "the gateway refuses %s without a signature",
  async (_, method) => {
    const channel = openChannel(server.rocketmq!);
    const empty = Buffer.alloc(0);
    const answer = new Promise<Buffer>((message, end) => {
      if (method.methodKind === "unary") channel.unaryRaw(method, empty).then(message, end);
      else if (method.methodKind === "server_streaming") channel.serverStreamRaw(method, empty, { message, end });
      else channel.duplexRaw(method, { message, end }).write(empty);
    });
    const { status, content } = decode(method.output, await answer.finally(() => channel.close())) as never;
    expect(status ?? content?.["value"]).toMatchObject({
      code: UNSUPPORTED.includes(method.name) ? Code.NOT_IMPLEMENTED : Code.UNAUTHORIZED,
    });
  },
);
