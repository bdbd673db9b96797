import { describe, expect, it } from "vitest";
import { FilterParts } from "../../../gen/gantry/v1/admin_pb.js";
import { RetryLaterError } from "../../../src/client/index.js";
import { connectTo } from "../../server/grpc/harness.js";
import { failure, quiet, range, setUp } from "../harness.js";

const HOUR = 3_600_000;
const group = { topic: "t", name: "g" };
const joining = { topic: "t", group: "g", ...quiet };

describe("an update", () => {
  const both = { tags: ["a"], filter: "n > 1" };

  it("through the SDK changes only the part of the filter that it gives", async () => {
    const { admin } = await setUp();
    await admin.createGroup({ ...group, ...both });
    for (const change of [
      { tags: ["a"] },
      { tags: ["b"] },
      { tags: [] },
      { filter: "n > 2" },
      { filter: "" },
      { maxAttempts: 2 },
    ]) {
      const before = await admin.updateGroup({ ...group, ...both });
      expect(await admin.updateGroup({ ...group, ...change })).toEqual({ ...before, ...change });
    }
  });

  it("through plain gRPC keeps an empty part, unless it is named or both are empty", async () => {
    const { admin, address } = await setUp();
    const plain = connectTo(address).admin;
    await admin.createGroup({ ...group, ...both });
    const update = async (filter: object, filterParts?: FilterParts) => {
      await admin.updateGroup({ ...group, ...both });
      const { tags, sql } = (await plain.updateGroup({ group: { ...group, filter }, filterParts })).group!.filter!;
      return [tags.join(), sql];
    };
    expect(await update({ tags: ["b"] })).toEqual(["b", "n > 1"]);
    expect(await update({ sql: "n > 2" })).toEqual(["a", "n > 2"]);
    expect(await update({}, FilterParts.SQL)).toEqual(["a", ""]);
    expect(await update({ tags: ["b"] }, FilterParts.BOTH)).toEqual(["b", ""]);
    expect(await update({})).toEqual(["", ""]);
    await expect(update({ tags: ["a"] })).rejects.toThrow(/filter_parts/);
  });
});

describe("an unnamed broadcast member", () => {
  it("rides through a broken connection and a restart, with its messages and its retries", async () => {
    const { admin, producer, proxied, restart } = await setUp();
    await admin.createGroup({ ...group, mode: "broadcast" });
    await producer.send("t", { body: "before" });
    const { client, proxy } = await proxied();
    const done = new Set<string>();
    await client.consume(joining, (message) => {
      if (message.text() === "fails" && message.attempt === 1) throw new RetryLaterError(HOUR);
      done.add(message.text());
    }).ready;
    await producer.send("t", { body: "fails" });
    await expect
      .poll(async () => (await admin.describeGroup(group)).status.queues.some((one) => one.retrying))
      .toBe(true);
    proxy.cut();
    await Promise.all(range(8).map((queue) => producer.send("t", { body: `cut ${queue}`, queue })));
    await restart();
    await Promise.all(range(8).map((queue) => producer.send("t", { body: `restarted ${queue}`, queue })));
    await expect.poll(() => done.size).toBe(16);
    expect(await admin.retryMessages({ topic: "t", group: "g", all: true })).toEqual({ retried: 1 });
    await expect.poll(() => done.has("fails")).toBe(true);
    expect(done.has("before")).toBe(false);
  });

  it("honours from, and holds nothing once it has closed", async () => {
    const { admin, client, producer, advanceClock } = await setUp();
    await admin.createTopic({ name: "t", retentionMs: 60_000 });
    await admin.createGroup({ ...group, mode: "broadcast" });
    await producer.send("t", { body: "before" });
    const seen: string[] = [];
    await client.consume({ ...joining, from: "earliest", limit: 1 }, (message) => seen.push(message.text())).closed;
    expect(seen).toEqual(["before"]);
    await expect.poll(async () => (await admin.describeGroup(group)).status.members).toEqual([]);
    await producer.send("t", { body: "after" });
    await advanceClock(120_000);
    await expect
      .poll(async () => (await admin.describeTopic("t")).status.queues.some((one) => one.messages))
      .toBe(false);
  });

  it("gets the messages of a shard that its topic spreads to", async () => {
    const { admin, client, producer } = await setUp();
    await admin.createTopic({ name: "t", queues: 1 });
    const seen: string[] = [];
    await client.consume({ ...joining, mode: "broadcast" }, (message) => seen.push(message.text())).ready;
    await admin.updateTopic({ name: "t", queues: 2 });
    await producer.send("t", { body: "new", queue: 1 });
    await expect.poll(() => seen).toEqual(["new"]);
  });
});

it("a named broadcast member that is away has its messages held on a shard that its topic spreads to", async () => {
  const { admin, client, producer, advanceClock } = await setUp();
  await admin.createTopic({ name: "t", queues: 1 });
  const seen: string[] = [];
  const join = (member: string) =>
    client.consume({ ...joining, mode: "broadcast", member }, (message) => seen.push(`${member} ${message.text()}`));
  const away = join("away");
  await away.ready;
  await away.close();
  await admin.updateTopic({ name: "t", queues: 2 });
  await producer.send("t", { body: "new", queue: 1 });
  await producer.send("unread", { body: "" });
  join("here");
  await expect
    .poll(async () => (await admin.describeGroup(group)).status.queues)
    .toContainEqual(expect.objectContaining({ member: "here", queue: 1, offset: 1 }));
  await advanceClock(100 * HOUR);
  await expect
    .poll(async () => (await admin.describeTopic("unread")).status.queues.some((one) => one.messages))
    .toBe(false);
  expect((await admin.describeGroup(group)).status.queues).toContainEqual(
    expect.objectContaining({ member: "away", queue: 1, ready: 1 }),
  );
  join("away");
  await expect.poll(() => seen).toEqual(["here new", "away new"]);
});

it("the cluster names abandoned groups and members, until they are deleted", async () => {
  const { admin, client, producer, advanceClock } = await setUp();
  await admin.createGroup(group);
  const pod = client.consume({ topic: "t", group: "cache", mode: "broadcast", member: "pod" }, () => undefined);
  await pod.ready;
  const member = { topic: "t", name: "cache", member: "pod" };
  expect(await failure(admin.deleteMember(member))).toMatchObject({ code: "MEMBER_CONNECTED" });
  await pod.close();
  await expect
    .poll(async () => (await admin.describeGroup({ topic: "t", name: "cache" })).status.members)
    .toMatchObject([{ connected: false }]);
  await Promise.all(range(8).map((queue) => producer.send("t", { body: "", queue })));
  await advanceClock(8 * 24 * HOUR);
  const abandoned = async () =>
    (await admin.describeCluster()).risks.flatMap(({ kind, text }) => (kind === "abandoned-group" ? text : [])).sort();
  await expect
    .poll(abandoned)
    .toEqual([
      'Group "g" of topic "t" has had no consumer for 8 days, and keeps 8 messages on disk. Start its consumer, or remove it with: gantry group delete g --topic t',
      'Member "pod" of group "cache" of topic "t" has been away for 8 days, and keeps 8 messages on disk. Start its consumer, or remove it with: gantry group delete-member cache --topic t --member pod',
    ]);
  expect(await admin.deleteMember(member)).toEqual({ deleted: true });
  await admin.deleteGroup(group);
  await expect.poll(abandoned).toEqual([]);
});
