import { randomBytes } from "node:crypto";
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, expect, it, onTestFinished } from "vitest";
import { PROJECT_ROOT, ServeProcess, makeTemporaryDirectory } from "../../support/gantry-process.js";
import { linesOf, numbered, startHarness } from "../harness.js";

const { server, admin, run, succeed, text, json, shell, terminal, stored } = await startHarness();
const folder = await makeTemporaryDirectory();
afterAll(() => rm(folder, { recursive: true }));

const bodies = async (topic: string) => (await stored(topic)).map((message) => message.text());

it("sends one message with every field, and a duplicate only once", async () => {
  const command =
    "send one paid -t payment -k order-17 --lookup-key a --lookup-key b -H x=1=2 -H __proto__=p --idempotency-key i";
  const [receipt] = await json(command);
  expect(receipt).toMatchObject({ offset: 0, duplicate: false });
  expect(await text(command)).toContain(`duplicate of ${receipt.id}`);
  const [message, ...others] = await json("consume one");
  expect(message).toMatchObject({
    id: receipt.id,
    body: "paid",
    tag: "payment",
    orderKey: "order-17",
    lookupKeys: ["a", "b"],
  });
  expect(Object.entries(message.properties)).toEqual([
    ["x", "1=2"],
    ["__proto__", "p"],
  ]);
  expect(others).toEqual([]);
});

it("sends with a priority and a time to live, and shows what has expired", async () => {
  await succeed(["topic", "create", "timely", "--queues", "1"]);
  await succeed(["send", "timely", "usual"]);
  const [{ id }] = await json("send timely stale --ttl 1ms");
  await succeed(["send", "timely", "urgent", "--priority", "9", "--ttl", "1h"]);
  expect(await json("consume timely --group g --count 2")).toMatchObject([
    { body: "urgent", priority: 9, ttlMs: 3_600_000 },
    { body: "usual" },
  ]);
  expect(await text(`find timely --id ${id}`)).toMatch(/Expires.*g +expired/s);
  expect(await text("group describe g --topic timely")).toMatch(/EXPIRED +OLDEST\n.* 1 +-\n/);
  expect((await run(["send", "timely", "x", "--priority", "10"])).stderr).toContain("from 0 to 9");
});

it("streams a large file in order, and shows progress only on a terminal", async () => {
  const file = join(folder, "large.log");
  const lines = numbered(40_000, 100);
  await writeFile(file, lines.join("\n"));
  expect(await succeed(["send", "large", "-f", file, "-k", "k"])).toMatchObject({
    stdout: "Sent 40,000 messages to large.\n",
    stderr: "",
  });
  expect(await text("consume large")).toBe(`${lines.join("\n")}\n`);
  expect((await terminal(`gantry send progress -f ${file}`).exited).stdout).toMatch(
    /\[[#-]{20}\] \d+% of 3.9MiB.*Sent 40,000/s,
  );
});

it("tidies a file from Windows, and says so", async () => {
  const input = Buffer.from("\ufeffcafé\r\n\r\n注文\r\n", "utf16le");
  expect((await succeed("send windows -k k", { input })).stderr).toMatch(/UTF-16.*CRLF.*1 blank line/);
  expect(await bodies("windows")).toEqual(["café", "注文"]);
});

it("sends nothing of a binary file that it was not told how to read", async () => {
  expect(await run(["send", "images", "--file", join(PROJECT_ROOT, "docs/images/console.png")])).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/not UTF-8 text.*--format raw.* 0 messages were sent/),
  });
  expect(await text("topic list")).not.toContain("images");
});

it("keeps bytes that are not text, with --exact and in raw", async () => {
  const input = Buffer.from("caf\xe9\n\x00\xff\x1b\n", "latin1");
  await succeed("send latin - -k k --exact", { input });
  expect((await succeed("consume latin")).stdoutBytes).toEqual(input);

  const largest = randomBytes(4_000_000);
  await succeed("send raw --format raw", { input: largest });
  expect((await succeed("consume raw --raw")).stdoutBytes.equals(largest)).toBe(true);
  expect(await run("send raw --format raw", { input: Buffer.alloc(4_000_001) })).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("4,000,000"),
  });
});

it("takes back what consume --json prints, also into a topic with fewer queues", async () => {
  const input =
    '{"body":"a\\nb","tag":"t","queue":7,"lookupKeys":["l"],"properties":{"p":"é"}}\n{"bodyBase64":"/wA=","orderKey":"k"}\n{"body":""}';
  await succeed("send original --format jsonl", { input });
  await admin.createTopic({ name: "copy", queues: 1 });
  expect(await shell("gantry consume original --json | gantry send copy --format jsonl")).toMatchObject({
    code: 0,
    stderr: "",
  });
  const content = async (topic: string) =>
    (await stored(topic))
      .map(({ body, tag, orderKey, lookupKeys, properties }) =>
        JSON.stringify([[...body], tag, orderKey, lookupKeys, properties]),
      )
      .sort();
  expect(await content("copy")).toEqual(await content("original"));
  expect(await content("copy")).toHaveLength(3);
});

it.each([
  ["json", "{oops", /not valid JSON/],
  ["limit", `{"body":"x","tag":"${"t".repeat(256)}"}`, /tag: 256 bytes/],
  ["queue", '{"body":"x","queue":1}', /no queue 1/],
])("stops at a bad line (%s), and goes on from it", async (topic, bad, cause) => {
  await admin.createTopic({ name: topic, queues: 1 });
  const good = numbered(1000).map((body) => JSON.stringify({ body }));
  const input = [...good.slice(0, 600), "", bad, ...good.slice(600)].join("\n");
  const { code, stderr } = await run(`send ${topic} --format jsonl`, { input });
  expect(code).toBe(1);
  expect(stderr).toMatch(/Bad line 602 of standard input: .* 600 messages were sent before it, and none after/);
  expect(stderr).toMatch(cause);
  expect(await bodies(topic)).toEqual(numbered(600));
  await succeed(`send ${topic} --format jsonl --from-line 603`, { input });
  expect(await bodies(topic)).toEqual(numbered(1000));
});

it("stores a file once under an idempotency key, with a receipt for each line", async () => {
  const first = await json("send once --idempotency-key file --receipts", { input: "a\n\nb\n" });
  expect(first.map((receipt) => receipt.line).sort()).toEqual([1, 3]);
  expect(await json("send once --idempotency-key file", { input: "a\n\nb\nc\n" })).toMatchObject([
    { sent: 3, duplicates: 2 },
  ]);
  expect((await bodies("once")).sort()).toEqual(["a", "b", "c"]);
});

it("loses no line of another file under the same idempotency key, and repeats none of a corrected one", async () => {
  const send = (input: string) => json("send reused -k k --idempotency-key daily", { input });
  await send("a\na\nb\n");
  expect(await send("x\ny\nz\n")).toMatchObject([{ sent: 3, duplicates: 0 }]);
  expect(await send("\ufeffx\r\nY\r\nz")).toMatchObject([{ sent: 3, duplicates: 2 }]);
  expect(await bodies("reused")).toEqual(["a", "a", "b", "x", "y", "z", "Y"]);
});

it("sends a slow pipe's lines as they come, and accounts for them when interrupted", async () => {
  const sending = server.spawn(["send", "slow", "--receipts"]);
  sending.child.stdin.write("a\n");
  await sending.waitFor("stdout", /"line":1/);
  expect(await sending.end("SIGINT")).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/line 2 .* 1 message was sent/),
  });
});

it("says how far it got when the server dies", async () => {
  const doomed = await ServeProcess.start();
  onTestFinished(() => doomed.dispose());
  const sending = doomed.spawn(["send", "t", "--receipts", "--timeout", "5s"]);
  sending.child.stdin.write("a\n");
  await sending.waitFor("stdout", /"line":1/);
  await doomed.kill();
  sending.child.stdin.write("b\n");
  const { code, stdout, stderr } = await sending.exited;
  expect([code, linesOf(stdout).length]).toEqual([1, 1]);
  expect(stderr).toMatch(/Stopped at line 2 .* 1 message was sent before it/);
});

it("names a file that it cannot read", async () => {
  expect(await run(["send", "t", "-f", join(folder, "absent")])).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("does not exist"),
  });
  expect(await run(["send", "t", "-f", folder])).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("is a directory"),
  });
});
