import { once } from "node:events";
import { connect as connectHttp2 } from "node:http2";
import { describe, expect, it, onTestFinished } from "vitest";
import { Consumer, PullRequestSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { encode, methodPath } from "../../../src/common/rpc/codec.js";
import { backlog, gate, range, SETTLED, setUp } from "../../client/harness.js";

const group = { topic: "jobs", name: "g" };

describe("a consumer keeps its lease while its client cancels 1,500 reads", () => {
  it.each([
    { when: "a few at a time", together: 10 },
    { when: "all at once", together: 1500 },
  ])("$when", async ({ together }) => {
    const { client, producer } = await setUp({ shards: 1 });
    await Promise.all([producer.send("jobs", {}), producer.send("t", {})]);
    const [started, finish] = [gate(), gate()];
    const seen: unknown[] = [];
    const onError = (error: Error) => seen.push(error);
    client.consume({ topic: "jobs", group: "g", onError }, async ({ attempt }) => {
      started.open(void seen.push(attempt));
      await finish.opened;
    });
    await started.opened;
    for (let done = 0; done < 1500; done += together) {
      const reads = range(together).map(() => client.read({ topic: "t", follow: true, onError }));
      await Promise.all(reads.map((read) => read.next()));
      await Promise.all(reads.map((read) => read.return!()));
    }
    finish.open();
    await expect.poll(() => backlog(client, group)).toEqual(SETTLED);
    expect(seen).toEqual([1]);
  });
});

describe("a pull that ends three times while it holds a message", () => {
  type Pull = Awaited<ReturnType<typeof pull>>;

  async function pull(address: string, headers: object) {
    const session = connectHttp2(`http://${address}`).on("error", () => undefined);
    onTestFinished(() => session.destroy());
    const path = methodPath(Consumer.method.pull);
    const stream = session.request({
      ":method": "POST",
      ":path": path,
      "content-type": "application/grpc",
      ...headers,
    });
    const request = encode(PullRequestSchema, { topic: "jobs", group: "g" });
    stream.on("error", () => undefined).end(Buffer.concat([Buffer.of(0, 0, 0, 0, request.length), request]));
    const closed = once(stream, "close").catch(() => undefined);
    await new Promise<void>((resolve) => stream.on("data", (bytes: Buffer) => bytes.includes("the job") && resolve()));
    return { session, stream, closed };
  }

  it.each([
    { how: "by its deadline", headers: { "grpc-timeout": "1S" }, end: () => undefined, attempt: 1 },
    {
      how: "after a proxy's GOAWAY",
      headers: {},
      async end({ session }: Pull) {
        session.goaway();
        await new Promise((answered) => session.settings({}, answered));
        session.destroy();
      },
      attempt: 1,
    },
    { how: "without a word", headers: {}, end: ({ stream }: Pull) => stream.close(8), attempt: 3 },
  ])("$how leaves it at attempt $attempt", async ({ headers, end, attempt }) => {
    const { address, client, admin, producer } = await setUp({ shards: 1 });
    await admin.createGroup({ ...group, backoffMs: [0] });
    await producer.send("jobs", { body: "the job" });
    for (let round = 0; round < 3; round++) {
      const held = await pull(address, headers);
      await Promise.all([Promise.resolve(end(held)), held.closed]);
    }
    const { value } = await client.messages({ topic: "jobs", group: "g" })[Symbol.asyncIterator]().next();
    expect(value.attempt).toBe(attempt);
  });
});
