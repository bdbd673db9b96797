// Each case starts a server on real files, calls every RPC in the descriptors, and opens the data again.
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type DescMethod, type DescService, fromBinary } from "@bufbuild/protobuf";
import { Metadata, status as Status } from "@grpc/grpc-js";
import { expect } from "vitest";
import { MessagingService } from "../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { Forwarding, ForwardRequestSchema } from "../../../gen/gantry/peer/v1/forwarding_pb.js";
import { Registry } from "../../../gen/gantry/peer/v1/registry_pb.js";
import { Replication } from "../../../gen/gantry/peer/v1/replication_pb.js";
import { Access } from "../../../gen/gantry/v1/access_pb.js";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { Consumer } from "../../../gen/gantry/v1/consumer_pb.js";
import { NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { Health } from "../../../gen/grpc/health/v1/health_pb.js";
import { readIdentity } from "../../../src/server/data/data-directory.js";
import { startNode } from "../../../src/server/node/start-node.js";
import { AdjustableClock } from "../../../src/common/util/adjustable-clock.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { PROTOCOL } from "../../../src/common/model/cluster/protocol.js";
import { encode, methodPath, sameBytes } from "../../../src/common/rpc/codec.js";
import { errorFromStatus } from "../../../src/common/rpc/status.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { CLUSTER_KEY, recordingLogger, writeClusterKey } from "../../server/security/harness.js";
import { bytesOf, type PlainClient, plainClient, textOf } from "../../support/plain-client.js";
import { checkErrorText, type Dice, fuzz } from "./fuzz.js";
import { Requests } from "./requests.js";

const ROUNDS = 12;
const HANG_MS = 40_000;

const KNOWN = {
  topic: ["t0", "t0", "t1"],
  group: ["t0", "t1"],
  name: ["t0", "t0", "t1", "t2"],
  principal: ["t0"],
  broker: ["main", "t0"],
  body: [Buffer.from("body")],
  "Resource.name": ["t0"],
  messageId: ["m1"],
  batchSize: [1, 16],
  "Protocol.oldest": [PROTOCOL.oldest],
  "Protocol.newest": [PROTOCOL.newest],
  "TopicDefinition.id": ["a".repeat(16)],
  "GroupDefinition.id": ["b".repeat(16), "c".repeat(16)],
  "GroupDefinition.topicId": ["a".repeat(16)],
  version: [0, 1, 1, 2, 3],
  queueShards: [0, 0, 1],
  seconds: [30n],
};

/** Resolves with the responses, and the error if there was one. */
async function call({ grpc, health }: PlainClient, method: DescMethod, requests: Buffer[], metadata: Metadata) {
  const responses: Buffer[] = [];
  const path = methodPath(method);
  let failure;
  await new Promise<void>((done) => {
    // A stream or a request may rightly stay silent, so it is left once the server has had it. A later fault still shows
    // in the log.
    const roundTrip = () => health.check().catch(() => undefined);
    const leaveSoon = (open: { cancel(): void }) =>
      void roundTrip()
        .then(roundTrip)
        .then(roundTrip)
        .then(() => open.cancel());
    if (method.methodKind === "unary") {
      const options = { deadline: Date.now() + HANG_MS };
      const unary = grpc.makeUnaryRequest(
        path,
        sameBytes,
        sameBytes,
        requests[0]!,
        metadata,
        options,
        (error, bytes) => {
          if (error) failure = error;
          else responses.push(bytes!);
          done();
        },
      );
      return method.name === "Request" ? leaveSoon(unary) : undefined;
    }
    const duplex =
      method.methodKind === "bidi_streaming" && grpc.makeBidiStreamRequest(path, sameBytes, sameBytes, metadata);
    const stream = duplex || grpc.makeServerStreamRequest(path, sameBytes, sameBytes, requests[0]!, metadata);
    stream.on("data", (bytes) => responses.push(bytes)).on("error", (error) => (failure = error));
    stream.on("status", () => done());
    if (duplex) for (const request of requests) duplex.write(request);
    leaveSoon(stream);
  });
  return { responses, error: failure && errorFromStatus(failure, "the server"), status: failure?.code };
}

/** The texts of the errors that a response carries, in either protocol. */
function errorsIn(value): string[] {
  if (!value || typeof value !== "object" || value instanceof Uint8Array) return [];
  if (value.$typeName === "gantry.v1.Error") return [`${value.reason} ${value.hint}`];
  if (value.$typeName === "apache.rocketmq.v2.Status") return [value.message];
  return Object.values(value).flatMap(errorsIn);
}

async function fuzzServices(dice: Dice, services: DescService[], port: "address" | "rocketmq", secured: boolean) {
  const folder = await mkdtemp(join(tmpdir(), "gantry-fuzz-"));
  const logger = recordingLogger();
  const data = join(folder, "data");
  const options = {
    data,
    disk: nodeDisk,
    clock: systemClock,
    logger,
    shards: 2,
    segmentBytes: 1 << 20,
    insecure: true,
  };
  const cleanups: (() => unknown)[] = [() => rm(folder, { recursive: true, force: true })];
  const start = async (more = {}) => {
    const node = await startNode({ ...options, ...more });
    const client = plainClient(node.address);
    const stop = () => (client.close(), node.close());
    cleanups.unshift(stop);
    return { node, client, stop };
  };
  try {
    const first = await start();
    const messages = ["a", "b", "c"].map((text) => ({ body: bytesOf(text), orderKey: "key" }));
    await first.client.producer.send({ topic: "untouched", messages });
    const requests = new Requests(dice, KNOWN);
    requests.learn(await first.client.producer.send({ topic: "t0", messages }));
    requests.learn(await first.client.producer.send({ topic: "t0", messages, transaction: { group: "t0" } }));
    await first.client.admin.createGroup({ group: { topic: "t0", name: "t0" } });
    await first.stop();

    const clusterKey = secured ? await writeClusterKey(folder) : undefined;
    const { node, stop } = await start({ clusterKey, rocketmq: port === "rocketmq" ? "127.0.0.1:0" : undefined });
    const client = plainClient(node[port]!);
    cleanups.unshift(() => client.close());
    const metadata = new Metadata();
    metadata.set("x-mq-client-id", "fuzz");
    if (secured) metadata.set("authorization", `Bearer ${CLUSTER_KEY}`);
    const { clusterId } = (await readIdentity(nodeDisk, data))!;
    requests.learn({ clusterId });
    const hello = encode(ForwardRequestSchema, { step: { case: "hello", value: { clusterId, protocol: PROTOCOL } } });

    for (let round = 0; round < ROUNDS; round++) {
      for (const method of services.flatMap((service) => service.methods)) {
        // Or there would soon be nothing left to call the others on.
        if (method.name.startsWith("Delete") && round < ROUNDS - 3) continue;
        const sent = Array.from({ length: method.methodKind === "bidi_streaming" ? 4 : 1 }, () =>
          requests.next(method.input),
        );
        if (method.parent === Forwarding && round > 0) sent.unshift(hello);
        const { responses, error, status } = await call(client, method, sent, metadata);
        const decoded = responses.map((bytes) => fromBinary(method.output, bytes));
        try {
          const texts = [error?.message ?? "", ...errorsIn(decoded)];
          texts.forEach(checkErrorText);
          const said = [...responses.map(String), ...logger.lines.splice(0).map(({ msg }) => `Logged: ${msg}`)];
          const surprise = /(Unexpected error|^Logged: .*[Uu]nexpected).{0,200}/m.exec(said.join("\n"));
          if (surprise) throw new Error(surprise[0]);
          const hangs = error?.code === "TIMEOUT" && method.name !== "Request";
          if (status === Status.INTERNAL || error?.code === "INTERNAL" || hangs) throw error;
        } catch (cause) {
          const hex = sent.map((bytes) => bytes.toString("hex", 0, 300)).join(" ");
          throw new Error(`${method.name} with ${hex}: ${(cause as Error).message}`, { cause });
        }
        for (const response of decoded) requests.learn(response);
      }
    }
    client.close();
    await stop();

    const clock = new AdjustableClock(systemClock);
    const { client: reader } = await start({ clock });
    // A session may have registered a broker. A shard with a replica there opens once that one has been waited for.
    const isOpen = () =>
      reader.consumer
        .read({ topic: "untouched" })
        .rest()
        .then(Boolean, () => void clock.advance(500));
    await expect.poll(isOpen, { timeout: HANG_MS }).toBe(true);
    const read = await reader.consumer.read({ topic: "untouched" }).rest();
    expect(read.flatMap((response) => response.messages).map(textOf)).toEqual(["a", "b", "c"]);
    for (const { name } of (await reader.admin.listTopics({})).topics)
      await reader.consumer.read({ topic: name }).rest();
  } finally {
    for (const cleanup of cleanups) await cleanup();
  }
}

fuzz("the public RPCs", 2, (dice) =>
  fuzzServices(dice, [Producer, Consumer, Admin, NameServer, Access, Health], "address", true),
);
fuzz("the gateway's RPCs", 1, (dice) => fuzzServices(dice, [MessagingService], "rocketmq", false));
fuzz(
  "the RPCs between nodes",
  1,
  (dice) => fuzzServices(dice, [Registry, Replication, Forwarding], "address", true),
  [42],
);
