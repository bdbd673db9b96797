import { expect, it, onTestFinished } from "vitest";
import { ServeProcess } from "../../support/gantry-process.js";
import { linesOf, numbered, startHarness } from "../harness.js";

const { server, admin, producer, run, succeed, text, json, shell, terminal, backlog, stored } = await startHarness();

it("acknowledges exactly what it printed, each queue in offset order", async () => {
  await Promise.all(
    numbered(5000).map((body, index) =>
      producer.send("exact", { body, orderKey: index % 3 ? `k${index % 50}` : undefined }),
    ),
  );
  const printed = [];
  for (const count of [1, 2345, 2654]) {
    printed.push(...(await json(`consume exact -g g -n ${count}`)));
    expect(await backlog("exact", "g")).toEqual({ ready: 5000 - printed.length, inFlight: 0, retrying: 0, dead: 0 });
  }
  expect(printed.map((message) => message.body).sort()).toEqual(numbered(5000).sort());
  for (let queue = 0; queue < 8; queue++) {
    const offsets = printed.filter((message) => message.queue === queue).map((message) => message.offset);
    expect(offsets).toEqual(offsets.map((_, index) => index));
  }
  expect(printed.every((message) => message.attempt === 1)).toBe(true);
  expect(await text("consume exact -g g --idle 200ms")).toBe("");
});

it("loses nothing to a closed pipe, costs no attempt, and says nothing", async () => {
  await admin.createTopic({ name: "closed", queues: 1 });
  await admin.createGroup({ name: "g", topic: "closed", maxAttempts: 1 });
  await Promise.all(numbered(100).map((body) => producer.send("closed", { body })));
  for (const flags of [["-g", "g"], ["--follow"]]) {
    const consuming = server.spawn(["consume", "closed", ...flags]);
    consuming.child.stdout.destroy();
    expect(await consuming.exited).toMatchObject({ code: 0, stderr: "" });
  }
  expect(await backlog("closed", "g")).toEqual({ ready: 100, inFlight: 0, retrying: 0, dead: 0 });
  expect(linesOf(await text("consume closed -g g -n 100"))).toEqual(numbered(100));
});

it("acknowledges nothing that does not fit in its output file", async () => {
  await producer.send("full", { body: "x".repeat(5000) });
  const result = await shell(
    'f=$(mktemp); (ulimit -f 1; gantry consume full -g g -n 1 >"$f"); code=$?; rm "$f"; exit $code',
  );
  expect(result).toMatchObject({ code: 1, stderr: expect.stringContaining("cannot be written") });
  expect(await backlog("full", "g")).toMatchObject({ ready: 1, retrying: 0 });
});

it("waits for new messages, and stops cleanly on a signal", async () => {
  await producer.send("live", { body: "old" });
  const consumers = [["-g", "g"], ["--follow"], ["--idle", "1h"]].map((flags) =>
    server.spawn(["consume", "live", ...flags]),
  );
  await Promise.all(consumers.map((consumer) => consumer.waitFor("stdout", /old/)));
  await producer.send("live", { body: "new" });
  for (const consumer of consumers) {
    await consumer.waitFor("stdout", /new/);
    expect(await consumer.end("SIGINT")).toMatchObject({ code: 0, stdout: "old\nnew\n", stderr: "" });
  }
  expect(await backlog("live", "g")).toMatchObject({ ready: 0, inFlight: 0 });
});

it("starts a new group where it is told, and says that an old one ignores that", async () => {
  await producer.send("start", { body: "old" });
  expect(await succeed("consume start -g g --from latest --idle 1ms")).toMatchObject({ stdout: "", stderr: "" });
  await producer.send("start", { body: "new" });
  expect(await succeed("consume start -g g --from earliest -n 1")).toMatchObject({
    stdout: "new\n",
    stderr: expect.stringContaining("gantry group seek g"),
  });
});

it("reads a part of a topic, and leaves no group behind", async () => {
  await Promise.all(
    numbered(6).map((body, n) =>
      producer.send("part", { body, queue: 3, tag: n % 2 ? "odd" : "even", properties: { n: body } }),
    ),
  );
  expect(await text("consume part -q 3 --from 2 --until 4")).toBe("2\n3\n");
  expect(await text("consume part -n 2")).toBe("0\n1\n");
  expect(
    await text(["consume", "part", "--tags", "odd", "--filter", "n > 1", "--from", "1h ago", "--idle", "1ms"]),
  ).toBe("3\n5\n");
  expect(await text("consume part --from latest --idle 1ms")).toBe("");
  expect(await admin.listGroups({ topic: "part" })).toEqual([]);
});

it("gives a pipe the exact bytes, and a terminal no control character", async () => {
  const body = "\x1b]0;title\x07\u009b2J\r";
  await producer.send("escape", { body, orderKey: body, lookupKeys: ["l"] });
  expect(await text("consume escape")).toBe(`${body}\n`);
  const script =
    "gantry consume escape; gantry consume escape --json; gantry consume escape -g g -n 1; gantry find escape --lookup-key l";
  const screen = (await terminal(script).exited).stdout;
  expect(screen.match(/\\u001b]0;title\\u0007\\u009b2J\\r/g)).toHaveLength(6);
  expect(screen.replaceAll("\r\n", "")).not.toMatch(/\p{Cc}/u);
});

it("fails plainly on an unknown topic, a bad filter, or another filter than the group's", async () => {
  await succeed("send mismatch a");
  await admin.createGroup({ name: "g", topic: "mismatch", tags: ["mine"] });
  expect(await run("consume nowhere --json")).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/gantry topic create nowhere.*TOPIC_NOT_FOUND/),
  });
  expect(await run(["consume", "mismatch", "--filter", "a = = 1"])).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("column 5"),
  });
  expect(await run("consume mismatch -g g --tags yours")).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/mine.*yours|yours.*mine/),
  });
});

it("does not mistake a dead server for an idle topic", async () => {
  const doomed = await ServeProcess.start();
  onTestFinished(() => doomed.dispose());
  await doomed.run(["send", "t", "a"]);
  const consuming = doomed.spawn(["consume", "t", "--idle", "4s"]);
  await consuming.waitFor("stdout", /a/);
  await doomed.kill();
  expect(await consuming.exited).toMatchObject({ code: 1, stderr: expect.stringContaining(doomed.address) });
});

it("waits in a group on a topic that nobody has sent to yet", async () => {
  const printed = succeed("consume not-yet -g early -n 1");
  await expect.poll(async () => (await run("topic describe not-yet")).code).toBe(0);
  await producer.send("not-yet", { body: "first" });
  expect(await printed).toMatchObject({ stdout: "first\n", stderr: expect.stringContaining("did not exist") });
});

it("fails to read a mistyped topic, and does not create it", async () => {
  for (const flags of ["", " --count 1", " --idle 1s", " --follow"])
    expect(await run(`consume ordres${flags}`)).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/does not exist/),
    });
  await expect(stored("ordres")).rejects.toMatchObject({ code: "TOPIC_NOT_FOUND" });
  expect(await text("topic list")).not.toContain("ordres");
});
