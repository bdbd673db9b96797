import { expect, it, onTestFinished } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { clientOf } from "../../client/harness.js";
import { runGantry } from "../../support/gantry-process.js";

it("names an abandoned member in the status and the metrics, with a command that removes it", async () => {
  const server = await startServer({ http: "127.0.0.1:0" });
  onTestFinished(() => server.close());
  const client = clientOf(server.address);
  const gantry = (words: string) => runGantry(words.split(" "), { env: { GANTRY_SERVER: server.address } });
  const metrics = async () => (await fetch(`${server.url}/metrics`)).text();
  const pod = client.consume({ topic: "t", group: "cache", mode: "broadcast", member: "pod" }, () => undefined);
  await pod.ready;
  await pod.close();
  const members = async () => (await client.admin.describeGroup({ topic: "t", name: "cache" })).status.members;
  await expect.poll(members).toMatchObject([{ connected: false }]);
  await client.producer().send("t", { body: "" });
  await server.advanceClock(8 * 86_400_000);
  await expect.poll(metrics).toMatch(/^gantry_group_abandoned_messages\{.*group="cache",member="pod"\} 1$/m);

  const [, command] = /- Group cache of t: member pod has been away.*\n +If it is no longer used: gantry (.*)/.exec(
    (await gantry("cluster status")).stdout,
  )!;
  expect((await gantry("group describe cache")).stdout).toContain(command);
  expect(await gantry(command!)).toMatchObject({ code: 2, stderr: expect.stringContaining("--yes") });
  expect(await gantry(`${command} --yes`)).toMatchObject({
    code: 0,
    stdout: "Deleted member pod of group cache of t.\n",
  });
  expect(await gantry(`${command} --yes`)).toMatchObject({ code: 1, stderr: expect.stringContaining("no member pod") });
  await expect.poll(metrics).not.toContain("gantry_group_abandoned_messages");
});
