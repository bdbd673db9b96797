import { expect, it } from "vitest";
import { linesOf, startHarness, words } from "../harness.js";

const { client, admin, producer, run, text, json, shell, terminal, stored, backlog } = await startHarness();

const failsWith = (code: number, stderr: RegExp) => ({ code, stdout: "", stderr: expect.stringMatching(stderr) });

it("creates, shows, changes, purges and deletes a topic", async () => {
  expect(await text("topic create life --queues 2 --retention 7d")).toBe("Created topic life with 2 queues.\n");
  expect(await json("topic create life --queues 2 --retention 7d")).toMatchObject([{ created: false }]);
  expect(await run("topic create life --queues 3")).toMatchObject(failsWith(1, /queues/));
  expect(await text("topic ls")).toMatch(/^life +2 +cluster +sync +7d +0 +0B +0$/m);
  expect(await json("topic update life --retention forever --max-bytes 1GiB")).toMatchObject([
    { queues: 2, retentionMs: 0, maxBytes: 2 ** 30 },
  ]);
  await producer.send("life", { body: "a" });
  expect(await text("topic describe life")).toMatch(/Retention: +forever.*Messages: +1\n/s);
  expect(await json("topic purge life --yes")).toEqual([{ purged: 1 }]);
  await text("topic rm life -y");
  expect(await run("topic describe life")).toMatchObject(failsWith(1, /does not exist/));
});

it("asks about new limits only if they cost something, and changes nothing until told to", async () => {
  await admin.createTopic({ name: "limited", queues: 1 });
  await producer.send("limited", { body: "unread" });
  await text("topic update limited --max-age 30d --retention 2d --max-bytes 1GiB");
  expect(await run("topic update limited --max-age 1s")).toMatchObject(
    failsWith(2, /remove 1 message .* even if unread/),
  );
  expect(await admin.describeTopic("limited")).toMatchObject({ maxAgeMs: 30 * 86_400_000 });
  expect(await json("topic update limited --max-age 1s --yes")).toMatchObject([{ maxAgeMs: 1000 }]);
});

it("asks before it destroys, and refuses where it cannot ask", async () => {
  await producer.send("precious", { body: "a" });
  await admin.createGroup({ name: "keeper", topic: "precious" });
  const commands = [
    "topic purge precious",
    "topic delete precious",
    "group delete keeper",
    "group seek keeper --to latest",
    "group skip keeper --all",
    "dlq purge keeper --all",
    "topic update precious --max-age 1s",
    "topic update precious --max-bytes 1B",
    "topic update precious --retention 1m",
    "topic update precious --replication async",
    "group update keeper --tags other",
    "group update keeper --filter x=1",
    "group update keeper --max-idle 1s",
    "tx rollback 1",
    "cancel precious 1",
  ];
  for (const command of commands)
    expect(await run(command, { input: "y\n" }), command).toMatchObject(failsWith(2, /no terminal.*--yes/));

  const answer = async (reply: string) => {
    const asking = terminal("gantry topic purge precious");
    await asking.waitFor("stdout", /\[y\/N\]/);
    asking.child.stdin.write(reply);
    return [(await asking.exited).code, (await stored("precious")).length];
  };
  expect(await answer("\n")).toEqual([1, 1]);
  expect(await answer("y\n")).toEqual([0, 0]);
});

it("creates, changes, moves, pauses and deletes a group", async () => {
  await admin.createTopic({ name: "steer", queues: 1 });
  await Promise.all(["a", "b", "c"].map((body) => producer.send("steer", { body, tag: "t" })));
  expect(
    await json(
      "group create pilot --topic steer --order queue --tags t,u --max-attempts 5 --backoff 100ms,1m --ack-timeout 1m --on-dead-letter continue",
    ),
  ).toMatchObject([
    {
      order: "queue",
      tags: ["t", "u"],
      maxAttempts: 5,
      backoffMs: [100, 60_000],
      ackTimeoutMs: 60_000,
      onDeadLetter: "continue",
    },
  ]);
  expect(await json(["group", "update", "pilot", "--filter", "x IS NULL", "--yes"])).toMatchObject([
    { tags: ["t", "u"], filter: "x IS NULL", maxAttempts: 5 },
  ]);
  expect(await text("group ls -t steer")).toMatch(
    /^pilot +steer +shared +queue +active +3 +0 +no consumer +tags t,u; x IS NULL$/m,
  );
  expect(await text("group describe pilot")).toMatch(
    /No consumer is connected.*3 messages.*See the oldest: gantry find steer /s,
  );

  expect(await json("group seek pilot --to latest --dry-run")).toEqual([
    {
      dryRun: true,
      moves: [
        { queue: 0, fromOffset: 0, toOffset: 3, effect: { replayed: 0, skipped: 3, unblocked: 0, approximate: true } },
      ],
    },
  ]);
  await text("group seek pilot -q 0 --to 2 --yes");
  await text("group pause pilot");
  expect(await text("group describe pilot")).toMatch(/is paused.*gantry group resume pilot --topic steer/s);
  await text("group resume pilot");
  expect(await text("consume steer -g pilot -n 1")).toBe("c\n");
  expect(await text("group describe pilot")).toContain("up to date");

  await admin.createTopic({ name: "steer2" });
  await admin.createGroup({ name: "pilot", topic: "steer2" });
  expect(await run("group describe pilot")).toMatchObject(failsWith(2, /steer, steer2.*--topic/));
  await text("group delete pilot --topic steer --yes");
  expect(await admin.listGroups({ topic: "steer" })).toEqual([]);
});

/** A group of the topic's name, in which "pay" has failed once and "ship" waits behind it. */
async function stuck(topic: string, maxAttempts: number) {
  await admin.createTopic({ name: topic });
  await admin.createGroup({ name: topic, topic, maxAttempts, backoffMs: [3_600_000] });
  const pay = await producer.send(topic, { body: "pay", orderKey: "order-17", lookupKeys: ["invoice-81"] });
  await producer.send(topic, { body: "ship", orderKey: "order-17" });
  const fail = () => Promise.reject(new Error("card \x1b[2Jdeclined"));
  await client.consume({ topic, group: topic, limit: 1, onError: () => undefined }, fail).closed;
  return pay;
}

it.each([
  ["retried", 5, "Try it again now", "pay\nship\n"],
  ["skipped", 1, "Or go on without it", "ship\n"],
])("says why a group is stuck, with a command that gets it %s", async (topic, maxAttempts, purpose, delivered) => {
  await stuck(topic, maxAttempts);
  const report = await text(`group describe ${topic}`);
  expect(report).toMatch(/Order key "order-17" is blocked by .* offset 0.*card \\u001b\[2Jdeclined/);
  expect(report).not.toContain("\x1b");
  expect(await shell(`${new RegExp(`${purpose}: (.*)`).exec(report)![1]} --yes`)).toMatchObject({ code: 0 });
  expect(await text(`consume ${topic} -g ${topic} -n ${linesOf(delivered).length}`)).toBe(delivered);
});

it("lists, redrives and purges dead letters", async () => {
  const { id } = await stuck("redriven", 1);
  expect(await json("dead-letter list redriven")).toMatchObject([{ id, body: "pay", attempts: 1, blocking: true }]);
  expect(await text("dead-letter list redriven --error-contains declined")).toMatch(
    new RegExp(`${id}.*order-17.*pay.*declined`),
  );
  expect(await json("dead-letter redrive redriven -k other")).toEqual([{ redriven: 0, left: 0 }]);
  expect(await json("dead-letter redrive redriven")).toEqual([{ redriven: 1, left: 0 }]);
  expect(await text("consume redriven -g redriven -n 2")).toBe("pay\nship\n");

  await stuck("purged", 1);
  expect(await json("dead-letter purge purged --all --yes")).toEqual([{ purged: 1 }]);
  expect(await backlog("purged", "purged")).toMatchObject({ dead: 0, ready: 1 });
});

it("finds a message in every way, and says where it stands in each group", async () => {
  const { id, queue } = await stuck("lost", 5);
  await admin.createGroup({ name: "fresh", topic: "lost" });
  await text("consume lost -g done -n 2");
  const report = await text("find lost --lookup-key invoice-81");
  for (const row of [/lost +retrying in \w+ +1 +.*declined/, /fresh +waiting/, /done +acknowledged/, /Body: +pay/])
    expect(report).toMatch(row);
  expect(await json(`find lost --id ${id}`)).toMatchObject([{ body: "pay", state: "enqueued" }]);
  expect(await json(`find lost --queue ${queue} --offset 1`)).toMatchObject([{ body: "ship" }]);
  expect(await json([...words("find lost -k order-17 --since"), "1h ago"])).toMatchObject([
    { body: "pay" },
    { body: "ship" },
  ]);
  expect(await run("find lost --lookup-key nothing")).toMatchObject(failsWith(1, /No message/));
});

it("delays a message, and cancels one with a definite answer", async () => {
  const [{ id }] = await json("send later never --delay 1h");
  expect(await text(`find later --id ${id}`)).toContain(`gantry cancel later ${id}`);
  expect(await json(`cancel later ${id} --yes`)).toEqual([{ id, cancelled: true }]);
  const [soon] = await json("send later soon --delay 100ms");
  expect(await text("consume later -n 1")).toBe("soon\n");
  expect(await run(`cancel later ${soon.id} --yes`)).toMatchObject(failsWith(1, /Too late/));
});

it("prepares, lists, commits and rolls back half messages", async () => {
  const [kept] = await json("send half kept --transaction-group shop");
  const [dropped] = await json("send half --transaction-group shop --receipts", { input: "dropped\n" });
  expect(await stored("half")).toEqual([]);
  expect((await json("transaction list -t half")).map(({ id }) => id).sort()).toEqual([kept.id, dropped.id].sort());
  expect(await text("transaction list")).toMatch(new RegExp(`${kept.id} +half +shop .* undecided`));
  expect(await json(`transaction commit ${kept.id}`)).toMatchObject([{ outcome: "commit", offset: 0 }]);
  await text(`transaction rollback ${dropped.id} --yes`);
  expect(await run(`transaction commit ${dropped.id}`)).toMatchObject(failsWith(1, /rolled back/));
  expect(await text("consume half")).toBe("kept\n");
});

it("shows the cluster", async () => {
  const [{ brokers, shards }] = await json("cluster status");
  const { name } = brokers[0];
  expect(brokers).toEqual([{ name, address: expect.any(String), live: true, protocol: 2 }]);
  expect(shards).toEqual(
    [0, 1].map(() => ({
      id: expect.any(Number),
      condition: "ok",
      leader: name,
      replicas: [name],
      inSync: [name],
      epoch: expect.any(Number),
      version: expect.any(Number),
      single: false,
      lagBytes: {},
    })),
  );
  expect(await text("cluster status")).toMatch(/BROKER +ADDRESS +STATE +PROTOCOL +ZONE\n.*live +2/);
});

it("does not let the SDK widen a selection with an empty field", async () => {
  const selection = { topic: "t", group: "g", queue: 0, orderKey: "" };
  await expect(admin.purgeDeadLetters(selection)).rejects.toThrow(/orderKey.* is empty/);
});
