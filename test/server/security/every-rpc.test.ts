// Holds every call in the descriptors to the rule that its .proto file declares, over a real socket.
import { Flow } from "../../../gen/gantry/peer/v1/flow_pb.js";
import { KeyMoves } from "../../../gen/gantry/peer/v1/key_moves_pb.js";
import { Offsets } from "../../../gen/gantry/peer/v1/offsets_pb.js";
import { SuspectLocks } from "../../../gen/gantry/peer/v1/suspect_lock_pb.js";
import { TopicCalls } from "../../../gen/gantry/peer/v1/topic_calls_pb.js";
import { rm } from "node:fs/promises";
import type { DescMessage, DescMethod, DescService } from "@bufbuild/protobuf";
import { afterAll, expect, it } from "vitest";
import { Code, MessagingService } from "../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { SendStreamResponseSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { startServer } from "../../../src/server/server.js";
import type { Right } from "../../../src/client/index.js";
import { MethodRule_Right, MethodRule_Scope } from "../../../gen/gantry/v1/options_pb.js";
import { effectOf, ruleOf } from "../../../src/common/model/method-rules.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { decode, encode, methodPath } from "../../../src/common/rpc/codec.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { Clients, CLUSTER_KEY, outcome, recordingLogger, writeClusterKey } from "./harness.js";

/**
 * Gantry only calls etcd. The gateway's calls are signed with access keys, and are walked last. Flow, KeyMoves,
 * Offsets, SuspectLocks and TopicCalls travel only inside forwarded calls.
 */
const ELSEWHERE =
  /^(etcdserverpb\.|apache\.rocketmq\.|gantry\.peer\.v1\.(Flow|KeyMoves|Offsets|SuspectLocks|TopicCalls)$)/;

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

it.each(
  methods
    .filter((method) => method.parent.typeName.startsWith("gantry."))
    .map((method) => [method.name, method] as const),
)("%s declares its right and its effect, and an audit name if it is an admin change", (_, method) => {
  const { right, effect, audit } = ruleOf(method);
  expect([right, effect], "Give it an option (rule) in its .proto file").not.toContain(0);
  if (right === MethodRule_Right.ADMIN && effectOf(method, {}) !== "read") expect(audit).not.toBe("");
});

it("serves the forwarded services to no caller", async () => {
  for (const method of [Flow, KeyMoves, Offsets, SuspectLocks, TopicCalls].flatMap(({ methods }) => methods))
    for (const token of [undefined, ...Object.values(tokens)]) expect(await attempt(method, token)).not.toBe("OK");
});

it("lets a field of the request change a call's effect", () => {
  const effect = (name: string, request: object) =>
    effectOf(
      methods.find((method) => method.name === name)!,
      request,
    );
  expect([{}, { dryRun: false }, { dryRun: true }].map((one) => effect("SeekGroup", one))).toEqual([
    "once",
    "once",
    "read",
  ]);
  expect([{}, { acceptLossAtEpoch: 0 }].map((one) => effect("ForceLeader", one))).toEqual(["read", "once"]);
  expect([{ revoke: [] }, { revoke: [{}] }].map((one) => effect("UpdatePrincipal", one))).toEqual([
    "repeatable",
    "once",
  ]);
});

it.each(methods.map((method) => [methodPath(method), method] as const))("%s keeps to its rule", async (_, method) => {
  if (method.parent.typeName.startsWith("grpc.")) return expect(await attempt(method, undefined)).toBe("OK");
  const { right, scope, audit } = ruleOf(method);
  const rule = (scope === MethodRule_Scope.CLUSTER ? "cluster " : "") + MethodRule_Right[right].toLowerCase();

  const nearMiss = tokens["cluster admin"]!.replace(/.$/, (last) => (last === "0" ? "1" : "0"));
  for (const token of [undefined, nearMiss]) expect(await attempt(method, token)).toBe("UNAUTHENTICATED");
  if (rule === "authenticated") return expect(await attempt(method, tokens.nobody)).toBe("OK");
  if (rule === "cluster_key") {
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
  if (audit === "") return;
  const logged = expect.objectContaining({ audit: true, operation: audit, principal: rule.replace(" ", "-") });
  await expect.poll(() => logger.lines).toContainEqual(logged);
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
