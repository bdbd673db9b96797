import { expect, it, onTestFinished } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { all, bodies, clientOf, range } from "../../client/harness.js";
import { RawClient } from "./raw-client.js";

async function setUp() {
  const server = await startServer({ rocketmq: "127.0.0.1:0", shards: 2 });
  onTestFinished(() => server.close());
  const open = (id: string) => {
    const raw = new RawClient(server.rocketmq!, { "x-mq-client-id": id });
    onTestFinished(() => raw.close());
    return raw;
  };
  return { server, open, gantry: clientOf(server.address) };
}

it("drops a message with a known id only if the same client sends the same again", async () => {
  const { open, gantry } = await setUp();
  const [first, second] = [open("first"), open("second")];
  const id = "01".padEnd(34, "A");
  const sendAll = (seconds: number) => {
    const born = { bornTimestamp: { seconds } };
    return Promise.all([
      first.send("t", id, born),
      second.send("t", id, born),
      first.send("t", id, born, { body: Buffer.from("another") }),
      first.send("t", id, born, { userProperties: { a: "1" } }),
      first.send("t", id, { ...born, tag: "tag" }),
      first.send("t", id, { ...born, keys: ["key"] }),
      first.send("t", id, { ...born, messageGroup: "group" }),
    ]);
  };
  const answers = await sendAll(1);
  expect(await sendAll(2)).toEqual(answers);
  expect(await bodies(gantry, "t")).toHaveLength(7);
  expect(await all(gantry.admin.findMessages({ topic: "t", id }))).toHaveLength(7);
});

it("gives two half messages with one id a transaction each", async () => {
  const { open } = await setUp();
  const prepare = async (client: string) =>
    (await open(client).send("t", "A", { messageType: "TRANSACTION" })).entries[0].transactionId;
  expect(new Set(await Promise.all(["first", "second", "first"].map(prepare))).size).toBe(2);
});

it.each([
  ["the gateway", { liteTopic: "a" }],
  ["a limit", { tag: "t".repeat(300) }],
  ["the broker's clock", { deliveryTimestamp: { seconds: 2 ** 33 } }],
])("stores nothing of a message group behind a message that %s refuses", async (_, fault) => {
  const { open, gantry } = await setUp();
  const message = (messageId: string, messageGroup: string, fields = {}) => ({
    topic: { name: "t" },
    body: Buffer.from(messageId),
    systemProperties: { messageId, messageGroup, ...fields },
  });
  const later = range(300).map((n) => message(`ship${n}`, "a"));
  const messages = [message("create", "a"), message("pay", "a", fault), ...later, message("other", "b")];
  const { entries } = await open("raw").call("SendMessage", { messages });
  expect(entries.filter(({ status }) => status.message.startsWith("EARLIER_SEND_FAILED"))).toHaveLength(300);
  expect((await bodies(gantry, "t")).sort()).toEqual(["create", "other"]);
});

it("counts check-backs only for a producer that has shown that it has a checker", async () => {
  const { server, open, gantry } = await setUp();
  await open("gone").send("t", "A", { messageType: "TRANSACTION" });
  const plain = open("plain");
  const { frames } = await plain.telemetry({ publishing: { topics: [{ name: "t" }] } });
  const asked = () => frames.flatMap((frame) => frame.recoverOrphanedTransactionCommand ?? []);
  const listed = () => all(gantry.admin.listTransactions());
  const checkBacks = async (count: number) => {
    for (const total of range(count).map((n) => asked().length + n + 1)) {
      await server.advanceClock(30_000);
      await expect.poll(() => asked().length).toBeGreaterThanOrEqual(total);
    }
  };
  await checkBacks(3);
  expect(await listed()).toMatchObject([{ checks: 0 }]);
  await plain.call("EndTransaction", { transactionId: asked()[0].transactionId });
  await checkBacks(2);
  await expect.poll(listed).toMatchObject([{ checks: 2 }]);
});
