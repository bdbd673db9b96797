import { expect, it, onTestFinished } from "vitest";
import { connect, DeferError } from "../../../src/client/index.js";
import { ServeProcess } from "../../support/gantry-process.js";

it("sets and removes a group's limits, and shows them and its deferrals, also in the metrics", async () => {
  const server = await ServeProcess.start({ args: ["--http", "127.0.0.1:0"] });
  const client = connect(server.address);
  onTestFinished(() => client.close({ timeoutMs: 0 }).finally(() => server.dispose()));
  const run = async (command: string) => (await server.run(command.split(" "))).stdout;
  await client.producer().sendBatch("orders", Array(300).fill({ body: "m", orderKey: "k" }));
  await client.producer().sendBatch("orders", Array(300).fill({ body: "m" }));
  await run("group create partner --topic orders --rate-limit 2 --max-in-flight 10");
  client.consume({ topic: "orders", group: "partner" }, ({ orderKey }) => {
    if (orderKey) throw new DeferError(3_600_000);
  });

  const url = /http:\/\/[\d.:]+/.exec(server.process.stdout)![0];
  const metrics = async () => (await fetch(`${url}/metrics`)).text();
  await expect.poll(metrics, { timeout: 60_000 }).toMatch(/group_deferred_total{.*} 1\n/);
  await expect.poll(metrics, { timeout: 60_000 }).toMatch(/limit_reached{.*limit="rate"} 1\n/);
  const page = await metrics();
  expect(page.match(/^gantry_group_limit{.*/gm)).toEqual([
    expect.stringMatching(/limit="rate"} 2$/),
    expect.stringMatching(/limit="in_flight"} 10$/),
  ]);
  expect(page).toMatch(/backlog_messages{.*state="deferred"} 1\n/);
  expect(page).not.toMatch(/failed_attempts_total{.*} [1-9]/);
  const report = await run("group describe partner");
  for (const part of [
    /Rate limit:? +2 a second\n/,
    /Max in flight:? +10\n/,
    /DEFERRED/,
    /deferred for \d/,
    /have deferred 1 message/,
  ])
    expect(report).toMatch(part);

  await run("group update partner --rate-limit none");
  const group = await client.admin.describeGroup({ topic: "orders", name: "partner" });
  expect(group).toMatchObject({ rateLimit: 0, maxInFlight: 10 });
});
