import { describe, expect, it } from "vitest";
import type { CheckAnswer, PendingMessage } from "../../src/client/index.js";
import { errorToProto } from "../../src/model/error-proto.js";
import { GantryError } from "../../src/model/errors.js";
import { all, bodies, clientOf, failure, gate, quiet, range, setUp } from "./harness.js";
import { Relay } from "./relay.js";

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

  it("keep the doubt of a lost answer when the next try of a batch is refused", async () => {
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
  it("answers no check-back while its work runs, even one that overtakes the receipt", async () => {
    const server = await setUp();
    const relay = await Relay.start(server.address);
    const checks = async () => (await all(server.admin.listTransactions()))[0]?.checks ?? 0;
    const receipt = gate();
    relay.onResponse = (name) => name === "SendStream" && receipt.opened;
    const producer = clientOf(relay.address).producer({ ...eager, checkTransaction: () => "rollback" });
    const work = gate<string>();
    const done = producer.transaction("t", { body: "placed" }, () => work.opened);
    await expect.poll(checks).toBeGreaterThan(1);
    receipt.open();
    await expect.poll(checks).toBeGreaterThan((await checks()) + 2);
    work.open("row 7");
    expect(await done).toMatchObject({ result: "row 7", offset: 0 });
    expect(await bodies(server.client, "t")).toEqual(["placed"]);
  });

  it("lets checkTransaction decide when the work throws, and otherwise rolls back", async () => {
    const { client } = await setUp();
    const checked = client.producer({
      transactionGroup: "a",
      checkTransaction: (message) => message.text() as CheckAnswer,
    });
    const unchecked = client.producer({ transactionGroup: "b" });
    const work = () => Promise.reject(new Error("reply lost"));
    await expect(checked.transaction("t", { body: "commit" }, work)).rejects.toThrow("reply lost");
    await expect(checked.transaction("t", { body: "rollback" }, work)).rejects.toThrow("reply lost");
    await expect(unchecked.transaction("t", { body: "unchecked" }, work)).rejects.toThrow("reply lost");
    expect([await bodies(client, "t"), await all(client.admin.listTransactions())]).toEqual([["commit"], []]);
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
