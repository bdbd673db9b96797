import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { measureConsume, measureSend } from "../../../src/cli/commands/bench/measure.js";
import { RandomPayloads } from "../../../src/cli/commands/bench/payloads.js";
import { jsonBodies, JsonPayloads } from "../../../src/cli/commands/bench/realistic.js";
import type { BenchResult } from "../../../src/cli/commands/bench/run-bench.js";
import { type Client, connect } from "../../../src/client/index.js";
import { ServeProcess } from "../../support/gantry-process.js";

let server: ServeProcess;
let client: Client;

beforeAll(async () => {
  server = await ServeProcess.start();
  client = connect(server.address);
});

afterAll(async () => {
  await client.close();
  await server.dispose();
});

const scratchTopics = async () => (await client.admin.listTopics()).filter(({ name }) => name.includes("bench"));

describe("gantry bench", () => {
  it("reports every phase as JSON, and leaves no topic behind", async () => {
    const run = await server.run(["bench", "--count", "2000", "--size", "100B", "--keys", "50", "--json"]);
    expect(run).toMatchObject({ code: 0, stderr: "" });
    const result = JSON.parse(run.stdout) as BenchResult;
    expect(result).toMatchObject({
      settings: { bodyBytes: 100, keys: 50 },
      send: { messages: 2000, latency: { samples: 2000 } },
      consume: { messages: 2000, redelivered: 0 },
      oneAtATime: { messages: 200 },
      endToEnd: { samples: 200 },
    });
    for (const rate of [result.send, result.consume]) expect(rate.perSecond * rate.seconds).toBeCloseTo(2000);
    expect(await scratchTopics()).toEqual([]);
  });

  it("makes realistic traffic over 100 topics, and removes them all", async () => {
    const run = await server.run(["bench", "--realistic", "--count", "1500", "--keys", "150", "--json"]);
    expect(run).toMatchObject({ code: 0, stderr: "" });
    expect(JSON.parse(run.stdout)).toMatchObject({
      settings: { realistic: true, topics: 100, queues: 4, keys: 200 },
      consume: { messages: 1500, redelivered: 0 },
    });
    expect(await scratchTopics()).toEqual([]);
  });

  it("has realistic bodies that are JSON of mixed sizes, and notices a changed one", () => {
    const payloads = new JsonPayloads();
    expect(JSON.parse(payloads.bodyOf(255).toString())).toMatchObject({ id: "000000ff" });
    const sizes = jsonBodies().map((body) => body.length);
    expect(Math.min(...sizes)).toBeLessThan(200);
    expect(Math.max(...sizes)).toBeGreaterThan(8192);
    expect(sizes.reduce((a, b) => a + b) / sizes.length / 1024).toBeCloseTo(1, 1);
    const body = Buffer.from(payloads.bodyOf(70_000));
    expect(payloads.numberOf(body)).toBe(70_000);
    body[40]! ^= 1;
    expect(payloads.numberOf(body)).toBe(-1);
  });

  it("prints a table for people, also for the largest body", async () => {
    const run = await server.run(["bench", "--count", "6", "--size", "4000000B"]);
    expect(run.code, run.stderr).toBe(0);
    expect(run.stdout).toMatch(/^Send, 4 in flight +[\d,]+ +[\d.]+ ms/m);
    expect(run.stdout).toMatch(/^Consume and acknowledge +[\d,]+/m);
  });

  it("removes its topic when it is interrupted", async () => {
    const running = server.spawn(["bench", "--count", "10000000", "--in-flight", "1"]);
    await expect.poll(scratchTopics).toHaveLength(1);
    expect(await running.end("SIGINT")).toMatchObject({ code: 1, stderr: expect.stringContaining("interrupted") });
    expect(await scratchTopics()).toEqual([]);
  });

  it.each([
    ["--size", "3B"],
    ["--size", "5MiB"],
    ["--count", "0"],
    ["--topics", "1001"],
    ["--in-flight", "1000000"],
  ])("refuses %s %s", async (flag, value) => {
    expect(await server.run(["bench", flag, value])).toMatchObject({ code: 2, stderr: expect.stringContaining(flag) });
  });
});

describe("the check of what was consumed", () => {
  const payloads = new RandomPayloads(64);
  const damaged = Buffer.from(payloads.bodyOf(1));
  damaged[63]! ^= 1;

  it.each([
    { topic: "damaged", sent: [0, damaged, 2], problem: "has another body" },
    { topic: "reordered", sent: [0, 2, 1], problem: "out of order" },
    { topic: "doubled", sent: [0, 1, 1, 2], problem: "3 messages were sent, and 4 stored" },
  ])("fails on a $topic message", async ({ topic, sent, problem }) => {
    await client.admin.createTopic({ name: topic, queues: 1 });
    const messageOf = (index: number) => {
      const what = sent[index]!;
      return { body: typeof what === "number" ? payloads.bodyOf(what) : what };
    };
    await measureSend(client, { topic, count: sent.length, inFlight: 1, messageOf });
    const consuming = measureConsume(client, { topic, group: "g", count: 3, payloads, concurrency: 1, sequences: 1 });
    await expect(consuming).rejects.toThrow(problem);
  });
});
