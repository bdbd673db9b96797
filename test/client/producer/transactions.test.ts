import { describe, expect, it, onTestFinished, vi } from "vitest";
import {
  Producer,
  SendStreamRequestSchema,
  type SendStreamResponse,
  SendStreamResponseSchema,
} from "../../../gen/gantry/v1/producer_pb.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { decode, encode } from "../../../src/common/rpc/codec.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { startServer } from "../../../src/server/server.js";
import type { CheckAnswer, PendingMessage } from "../../../src/client/index.js";
import { ShardStreams } from "../../../src/client/connection/shard-streams.js";
import { errorToProto } from "../../../src/common/model/encoding/error-proto.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { parseMessageId } from "../../../src/common/model/ids.js";
import { RecordFinder } from "../../../src/engine/shard/record-finder.js";
import { storageFailed } from "../../../src/engine/log/disk/storage-errors.js";
import { connectTo } from "../../server/grpc/harness.js";
import { all, bodies, clientOf, failure, gate, quiet, range, setUp } from "../harness.js";
import { Relay } from "../relay.js";

const eager = { transactionGroup: "checkout", firstCheckMs: 20, checkIntervalMs: 50, maxChecks: 1000, ...quiet };

describe("transactions", () => {
  it("hide a half message until its commit, and keep the first outcome across a restart", async () => {
    const { client, restart } = await setUp();
    const producer = client.producer({ transactionGroup: "checkout" });
    const placed = await producer.prepare("t", { body: "placed", orderKey: "k" });
    const dropped = await producer.prepare("t", { body: "dropped", orderKey: "k" });
    await producer.send("t", { body: "plain", orderKey: "k" });
    expect(await bodies(client, "t")).toEqual(["plain"]);
    const [receipt, racing] = await Promise.all([
      placed.commit(),
      client.admin.commitTransaction(placed.id),
      dropped.rollback(),
    ]);
    expect(receipt).toEqual({ id: placed.id, ...racing, offset: 1, duplicate: false });
    await restart();
    expect(await placed.commit()).toEqual(receipt);
    await dropped.rollback();
    for (const late of [placed.rollback, dropped.commit])
      expect((await failure(late())).code).toBe("TRANSACTION_CONFLICT");
    expect(await bodies(client, "t")).toEqual(["plain", "placed"]);
  });

  it("give each of many outcomes made at once its own answer, also across a restart", async () => {
    const { client, restart } = await setUp();
    const producer = client.producer({ transactionGroup: "checkout" });
    const prepared = await Promise.all(range(600).map((n) => producer.prepare("t", { body: `${n}`, orderKey: "k" })));
    await prepared[7]!.rollback();
    const restarted = restart();
    const cancelled = failure(prepared[8]!.commit({ signal: AbortSignal.abort() }));
    const ends = await Promise.all(prepared.map(({ commit }) => commit().catch((error) => error)));
    await restarted;
    expect([ends[7].code, (await cancelled).code]).toEqual(["TRANSACTION_CONFLICT", "CANCELLED"]);
    const stored = await bodies(client, "t");
    expect(stored).toHaveLength(599);
    for (const [n, { offset }] of ends.entries()) if (n !== 7) expect(stored[offset]).toBe(`${n}`);
  });

  it("keep an outcome or a cancellation that is under way when the client closes", async () => {
    const { client, address } = await setUp();
    const producer = client.producer({ transactionGroup: "checkout" });
    const placed = await producer.prepare("t", { body: "placed" });
    const dropped = await producer.prepare("t", { body: "dropped" });
    const reminder = await producer.send("t", { body: "later", delayMs: 3_600_000 });
    const cancelled = client.producer().cancelDelayed("t", reminder.id);
    const results = await Promise.all([placed.commit(), dropped.rollback(), cancelled, client.close()]);
    expect(results).toMatchObject([{ offset: 0 }, undefined, true, undefined]);
    expect(await all(clientOf(address).admin.listTransactions())).toEqual([]);
  });

  it("keep the unknown outcome of a lost answer when the next try of a batch is refused", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    const producer = clientOf(relay.address).producer({ transactionGroup: "checkout" });
    const prepared = await Promise.all(range(2).map((n) => producer.prepare("t", { body: `${n}`, orderKey: "k" })));
    relay.onResponse = (name, response) => {
      if (name !== "EndTransactions") return;
      if (relay.requests(name).length === 1)
        throw new GantryError("UNAVAILABLE", "Lost.", { retryable: true, outcomeUnknown: true });
      response.results[0].error = errorToProto(new GantryError("PERMISSION_DENIED", "No longer allowed."));
    };
    const [refused, receipt] = await Promise.all([failure(prepared[0]!.commit()), prepared[1]!.commit()]);
    expect(refused).toMatchObject({ code: "PERMISSION_DENIED", outcomeUnknown: true });
    expect(receipt.id).toBe(prepared[1]!.id);
  });

  it.each(["answered", "refused", "never answered"])(
    "send a steady flow of outcomes on a stream, where they are %s",
    async (fate) => {
      const server = await setUp();
      const relay = await Relay.start(server.address);
      const producer = clientOf(relay.address).producer({ transactionGroup: "checkout" });
      const prepared = await Promise.all(range(60).map((n) => producer.prepare("t", { body: `${n}`, orderKey: "k" })));
      const streamed = () => relay.requests("SendStream").filter(({ outcomes }) => outcomes);
      relay.onRequest = (_, { outcomes }) => {
        if (outcomes && fate === "refused") throw new GantryError("BROKER_BUSY", "Busy.", { retryable: true });
      };
      relay.onResponse = (_, { outcomes }) => outcomes && fate === "never answered" && new Promise(() => undefined);
      const committed = [];
      do {
        const [first, second, third] = prepared.splice(0, 3);
        await server.client.admin.rollbackTransaction(third!.id);
        const [receipt, , conflict] = await Promise.all([
          first!.commit(),
          second!.rollback(),
          failure(third!.commit()),
        ]);
        expect(receipt).toMatchObject({ id: first!.id, offset: committed.length });
        expect(conflict.code).toBe("TRANSACTION_CONFLICT");
        committed.push(`${3 * committed.length}`);
      } while (streamed().length === 0);
      expect(await bodies(server.client, "t")).toEqual(committed);
      if (fate !== "answered") expect(relay.requests("EndTransactions")).toHaveLength(committed.length);
    },
  );

  it("end on a plain SendStream, in a request that has nothing else", async () => {
    const { client, address } = await setUp();
    const { id } = await client.producer({ transactionGroup: "checkout" }).prepare("t", { body: "m" });
    const commit = { id, outcome: Outcome.COMMIT };
    const channel = openChannel(address);
    onTestFinished(() => channel.close());
    const responses: SendStreamResponse[] = [];
    const stream = channel.duplexRaw(Producer.method.sendStream, {
      message: (bytes) => void responses.push(decode(SendStreamResponseSchema, bytes)),
      end: () => undefined,
    });
    for (const request of [
      { topic: "t", outcomes: { transactions: [commit] } },
      { outcomes: { transactions: range(257).map(() => commit) } },
      { outcomes: { transactions: [{ ...commit, id: "wrong" }, commit] } },
    ])
      stream.write(encode(SendStreamRequestSchema, request));
    await expect
      .poll(() => responses.map(({ error }) => error?.code))
      .toEqual(["INVALID_ARGUMENT", "LIMIT_EXCEEDED", undefined]);
    expect(responses[2]!.outcomes!.results).toMatchObject([{ error: { code: "INVALID_ARGUMENT" } }, { offset: 0n }]);
  });

  it("fail alone when their half message cannot be read, and are then tried again alone", async () => {
    const { client, address, restart } = await setUp();
    const producer = client.producer({ transactionGroup: "checkout" });
    const prepared = await Promise.all(range(6).map((n) => producer.prepare("t", { body: `${n}`, orderKey: "k" })));
    // The broker no longer has them in memory.
    await restart();
    const { byId } = RecordFinder.prototype;
    const unreadable = new Set([0, 3].map((n) => parseMessageId(prepared[n]!.id)!.serial));
    const spy = vi.spyOn(RecordFinder.prototype, "byId").mockImplementation(function (this: RecordFinder, id) {
      if (!unreadable.delete(id.serial)) return byId.call(this, id);
      return Promise.reject(storageFailed(new Error("EIO"), "segment", false));
    });
    onTestFinished(() => spy.mockRestore());
    const transactions = prepared.slice(0, 3).map(({ id }) => ({ id, outcome: Outcome.COMMIT }));
    const { results } = await connectTo(address).producer.endTransactions({ transactions });
    expect(results.map(({ error }) => error?.code)).toEqual(["STORAGE_FAILED", undefined, undefined]);
    await Promise.all(prepared.slice(3).map(({ commit }) => commit()));
    expect((await bodies(client, "t")).sort()).toEqual(["1", "2", "3", "4", "5"]);
  });

  it("count as unchecked while no producer answers for them", async () => {
    const server = await startServer({ http: "127.0.0.1:0" });
    onTestFinished(() => server.close());
    const client = clientOf(server.address);
    const unchecked = async () =>
      /^gantry_unchecked_transactions\S* (\d+)/m.exec(await (await fetch(`${server.url}/metrics`)).text())![1];
    await client.producer({ transactionGroup: "checkout" }).prepare("t", {});
    expect(await unchecked()).toBe("0");
    await server.advanceClock(70_000);
    expect(await unchecked()).toBe("1");
    client.producer({ ...eager, checkTransaction: () => "unknown" });
    await expect.poll(unchecked).toBe("0");
  });

  it("need a transaction group", async () => {
    const { client, producer } = await setUp();
    expect((await failure(producer.prepare("t", {}))).hint).toMatch(/transactionGroup/);
    expect(() => client.producer({ checkTransaction: () => "commit" })).toThrow(/transactionGroup/);
  });

  it("are settled by another producer of the group, also after a restart", async () => {
    const { client, restart } = await setUp();
    const seen: PendingMessage[] = [];
    client.producer({ ...eager, checkTransaction: (message) => (seen.push(message), message.text() as CheckAnswer) });
    await restart();
    const crashing = client.producer(eager);
    const committed = await crashing.prepare("t", { body: "commit", queue: 0, tag: "x", lookupKeys: ["l"] });
    const rolledBack = await crashing.prepare("t", { body: "rollback", queue: 1 });
    await expect.poll(() => all(client.admin.listTransactions())).toEqual([]);
    expect(await bodies(client, "t")).toEqual(["commit"]);
    expect(seen.find(({ id }) => id === committed.id)).toMatchObject({
      topic: "t",
      tag: "x",
      lookupKeys: ["l"],
      offset: undefined,
    });
    expect((await failure(rolledBack.commit())).code).toBe("TRANSACTION_CONFLICT");
  });

  it("are parked after the last check that was really sent, for an operator", async () => {
    const { client, admin, advanceClock } = await setUp();
    const { id } = await client.producer({ ...eager, maxChecks: 2 }).prepare("t", { body: "parked" });
    await advanceClock(60_000);
    expect(await all(admin.listTransactions())).toMatchObject([{ id, checks: 0, parked: false }]);
    client.producer({ ...eager, checkTransaction: () => "unknown" });
    await expect
      .poll(() => all(admin.listTransactions({ parkedOnly: true })))
      .toMatchObject([{ id, checks: 2, transactionGroup: "checkout" }]);
    await admin.commitTransaction(id);
    expect(await bodies(client, "t")).toEqual(["parked"]);
  });

  it("are checked although other checks throw, hang or answer nonsense", async () => {
    const { client } = await setUp();
    const errors = new Set<string>();
    const hung: AbortSignal[] = [];
    const producer = client.producer({
      ...eager,
      onError: (error) => errors.add(error.message),
      checkTransaction: (message, { signal }) => {
        if (message.text() === "throw") throw new Error("no database");
        if (message.text() !== "hang") return message.text() as CheckAnswer;
        hung.push(signal);
        return new Promise(() => undefined);
      },
    });
    for (const body of [...Array(20).fill("hang"), "throw", "yes"]) await producer.prepare("t", { body });
    await Promise.all(range(10).map(() => producer.prepare("t", { body: "commit" })));
    await expect.poll(() => bodies(client, "t"), { timeout: 20_000 }).toHaveLength(10);
    await expect
      .poll(() => [...errors].sort())
      .toEqual([expect.stringMatching(/must be one of "commit"/), "no database"]);
    await producer.close();
    expect(hung.map(({ aborted }) => aborted)).toEqual(Array(20).fill(true));
  });
});

describe("the one-call form", () => {
  it("answers and spends no check-back while its work runs, even one that overtakes the receipt", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    let asked = 0;
    const checks = () => asked;
    const receipt = gate();
    relay.onResponse = (name, response) => {
      if (name === "CheckTransactions" && response.transaction) asked++;
      return name === "SendStream" && receipt.opened;
    };
    const producer = clientOf(relay.address).producer({ ...eager, maxChecks: 2, checkTransaction: () => "rollback" });
    const work = gate<string>();
    const done = producer.transaction("t", { body: "placed" }, () => work.opened);
    await expect.poll(checks).toBeGreaterThan(1);
    receipt.open();
    await expect.poll(checks).toBeGreaterThan(asked + 2);
    expect(await all(server.admin.listTransactions())).toMatchObject([{ checks: 0, parked: false }]);
    work.open("row 7");
    expect(await done).toMatchObject({ result: "row 7", offset: 0 });
    expect(await bodies(server.client, "t")).toEqual(["placed"]);
  });

  it("lets checkTransaction decide when the work throws, and otherwise leaves it undecided", async () => {
    const { client } = await setUp();
    const checked = client.producer({
      transactionGroup: "a",
      checkTransaction: (message) => message.text() as CheckAnswer,
    });
    const errors: Error[] = [];
    const unchecked = client.producer({ ...eager, onError: (error) => errors.push(error) });
    const work = () => Promise.reject(new Error("reply lost"));
    await expect(checked.transaction("t", { body: "commit" }, work)).rejects.toThrow("reply lost");
    await expect(checked.transaction("t", { body: "rollback" }, work)).rejects.toThrow("reply lost");
    await expect(unchecked.transaction("t", { body: "unchecked" }, work)).rejects.toThrow("reply lost");
    const declined = unchecked.transaction("t", { body: "declined" }, async ({ rollback }) => {
      await rollback();
      throw new Error("declined");
    });
    await expect(declined).rejects.toThrow("declined");
    const left = await all(client.admin.listTransactions());
    expect([await bodies(client, "t"), left.length]).toEqual([["commit"], 1]);
    expect(errors).toMatchObject([{ outcomeUnknown: true, reason: expect.stringContaining(left[0]!.id) }]);
    client.producer({ ...eager, checkTransaction: () => "commit" });
    await expect.poll(async () => (await bodies(client, "t")).sort()).toEqual(["commit", "unchecked"]);
  });

  it("answers check-backs again after the checks of work that threw have taken all its room", async () => {
    const { client } = await setUp();
    const setPaused = vi.spyOn(ShardStreams.prototype, "setPaused");
    onTestFinished(() => setPaused.mockRestore());
    const recovered = gate();
    let hanging = 0;
    const checkTransaction = (_: PendingMessage, { checks }: { checks: number }) =>
      checks > 0 ? ("commit" as const) : (hanging++, recovered.opened.then(() => "rollback" as const));
    const producer = client.producer({ ...eager, firstCheckMs: 600_000, checkTimeoutMs: 600_000, checkTransaction });
    const work = () => Promise.reject(new Error("The database is down."));
    const thrown = Promise.allSettled(range(1024).map(() => producer.transaction("t", {}, work)));
    await expect.poll(() => hanging).toBe(1024);
    const other = client.producer(eager);
    await Promise.all(range(40).map(() => other.prepare("t", { body: "placed" })));
    await expect.poll(() => setPaused.mock.lastCall).toEqual([true]);
    recovered.open();
    await thrown;
    await expect.poll(() => bodies(client, "t")).toHaveLength(40);
  });

  it("runs the work once for one idempotency key, and commits nobody else's message", async () => {
    const { client } = await setUp();
    const shop = client.producer({ transactionGroup: "a", checkTransaction: () => "rollback" });
    const other = client.producer({ transactionGroup: "a" });
    const message = { body: "charged", idempotencyKey: "payment-81" };
    let charges = 0;
    const charge = () => ++charges;
    const declining = gate();
    const first = shop.transaction("t", message, () => declining.opened.then(() => Promise.reject(new Error("no"))));
    const undecided = { code: "TRANSACTION_UNDECIDED", retryable: true, outcomeUnknown: false };
    expect(await failure(shop.transaction("t", message, charge))).toMatchObject(undecided);
    expect(await failure(other.transaction("t", message, charge))).toMatchObject(undecided);
    declining.open();
    await expect(first).rejects.toThrow("no");
    expect([charges, await bodies(client, "t")]).toEqual([0, []]);

    const receipt = await shop.transaction("t", message, charge);
    expect(receipt).toMatchObject({ duplicate: false, result: 1, offset: 0 });
    expect(await other.transaction("t", message, charge)).toEqual({ ...receipt, duplicate: true, result: undefined });
    const plain = await shop.send("u", message);
    expect(await shop.transaction("u", message, charge)).toEqual({ ...plain, duplicate: true, result: undefined });
    expect((await failure((await shop.prepare("u", message)).rollback())).code).toBe("TRANSACTION_CONFLICT");
    expect([charges, await bodies(client, "t")]).toEqual([1, ["charged"]]);
  });

  it("says that the outcome is unknown when the broker stops during the work", async () => {
    const { client, stop, restart } = await setUp();
    const producer = client.producer({ ...eager, firstCheckMs: 1000, checkTransaction: () => "commit" });
    const error = await failure(producer.transaction("t", { body: "placed" }, stop, { timeoutMs: 2000 }));
    expect(error).toMatchObject({ outcomeUnknown: true, retryable: false });
    await restart();
    await expect.poll(() => bodies(client, "t")).toEqual(["placed"]);
  });

  it("is finished by close", async () => {
    const { client, address } = await setUp();
    const [started, work] = [gate(), gate()];
    const done = client
      .producer({ transactionGroup: "a" })
      .transaction("t", { body: "placed" }, () => (started.open(), work.opened));
    await started.opened;
    const closing = client.close();
    setImmediate(work.open);
    await Promise.all([done, closing]);
    expect(await bodies(clientOf(address), "t")).toEqual(["placed"]);
  });
});
