import { expect, it, onTestFinished } from "vitest";
import { startServer } from "../../src/server/server.js";
import { connect } from "../../src/client/index.js";
import { collect } from "../server/security/harness.js";

it("lists a topic's pending timers in due order, across pages and past those of other topics", async () => {
  const server = await startServer();
  const client = connect(server.address);
  onTestFinished(() => client.close().then(server.close));
  const producer = client.producer();
  const later = (topic: string, hours: number) =>
    producer.send(topic, { body: `${hours}`, delayMs: hours * 3_600_000 });
  await Promise.all(Array.from({ length: 5000 }, () => later("others", 2.5)));
  const [, , cancelled] = await Promise.all([5, 1, 4, 3, 2, 6].map((hours) => later("reminders", hours)));
  await producer.cancelDelayed("reminders", cancelled!.id);
  const pending = async () =>
    (await collect(client.admin.findMessages({ topic: "reminders", delayed: true, pageSize: 2 }))).map(({ message }) =>
      message.text(),
    );
  expect(await pending()).toEqual(["1", "2", "3", "5", "6"]);
  await server.advanceClock(1.5 * 3_600_000);
  await expect.poll(pending).toEqual(["2", "3", "5", "6"]);
});
