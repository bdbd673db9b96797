import { describe, expect, it } from "vitest";
import { PART_BYTES } from "../../../src/common/model/cluster/sizes.js";
import { LIMITS } from "../../../src/common/model/limits.js";
import { metadataPath } from "../../../src/server/data/data-directory.js";
import { DATA, type Machine } from "../../system/simulation/machine.js";
import { type Stage, story } from "../../system/simulation/stage.js";

async function refusalOf({ world }: Stage, machine: Machine): Promise<string> {
  machine.start();
  await world.until(`${machine.name} to be refused`, () => machine.startError);
  return `${machine.startError!.code}: ${machine.startError!.reason}`;
}

describe("a broker is refused", () => {
  it(
    "on the data directory of another broker, or of a name server",
    story(async (stage) => {
      const { a, ns, cluster } = stage;
      for (const machine of [a, ns]) await machine.stop();
      const other = cluster.add("other");
      other.disk = a.disk;
      expect(await refusalOf(stage, other)).toMatch(
        `DIRECTORY_UNUSABLE: "/data" is the data directory of broker "${a.name}"`,
      );
      other.disk = ns.disk;
      expect(await refusalOf(stage, other)).toMatch("is the data directory of a name server");
      other.options.role = "nameserver";
      other.disk = a.disk;
      expect(await refusalOf(stage, other)).toMatch(`is the data directory of broker "${a.name}"`);
      await stage.verdict();
    }),
  );

  it(
    "by the name server of another cluster",
    story(async (stage) => {
      const { b, cluster } = stage;
      const foreign = cluster.add("foreign", { role: "nameserver" });
      foreign.start();
      await b.stop();
      b.options.nameServer = foreign.name;
      expect(await refusalOf(stage, b)).toMatch(/PERMISSION_DENIED: .* belongs to another cluster/);
      expect(foreign.roles!.nameServer.brokers()).toEqual([]);
    }),
  );

  it(
    "under the name of one that is running, which carries on",
    story(async (stage) => {
      const { a, cluster } = stage;
      const before = cluster.records;
      const twin = cluster.add("twin", { brokerName: a.name });
      expect(await refusalOf(stage, twin)).toMatch(`A broker named "${a.name}" is already running at ${a.name}`);
      expect(cluster.records).toEqual(before);
      expect(await stage.offer(a, "still here")).toMatchObject({ offset: 0 });
    }),
  );

  it(
    "on a data directory that another has replaced",
    story(async (stage) => {
      const { b, cluster } = stage;
      b.kill();
      const { disk } = b;
      b.wipe();
      b.start();
      await cluster.converged();
      b.kill();
      b.disk = disk;
      expect(await refusalOf(stage, b)).toMatch("has run on another data directory since this one");
    }),
  );
});

describe("a name server", () => {
  it(
    "sends much metadata in parts, and a broker that loses the later ones asks again",
    story(async ({ a, cluster, network, topic, world }) => {
      await a.stop();
      const filter = { tags: Array.from({ length: LIMITS.filterTags }, (_, tag) => `${tag}`.padEnd(255, "t")) };
      for (let index = 0; index < 100; index++) await cluster.group(topic, { name: `g${index}`, filter });
      const sizes: number[] = [];
      network.onDelivery = ({ to, step, content }) => {
        if (to === a.name && step === "listing") sizes.push((content as Buffer).length);
      };
      const release = network.stall(({ to, step }) => to === a.name && step === "listing" && sizes.length === 1);
      a.start();
      await world.until("the first part", () => sizes.length > 0);
      await world.sleep(10_000);
      expect(a.roles).toBeUndefined();
      release();
      await cluster.healthy();
      expect(a.roles!.nameServer.groups(topic.id)).toHaveLength(100);
      expect(sizes.length).toBeGreaterThan(3);
      expect(Math.max(...sizes)).toBeLessThan(1.1 * PART_BYTES);
    }),
  );

  it.each([
    ["kept running", false],
    ["restarted with it, the stalest first", true],
  ])("restored from an older store elects nobody, if the brokers %s", (_, restarts) =>
    story(async (stage) => {
      const { a, b, c, ns, cluster, shard, world } = stage;
      await stage.send("before");
      const backup = ns.disk.getFile(metadataPath(DATA));
      const old = cluster.record(shard);
      a.kill();
      await stage.ledBy(b, c);
      await stage.send("not on a");
      ns.kill();
      const latest = ns.disk.getFile(metadataPath(DATA));
      ns.disk.setFile(metadataPath(DATA), backup);
      if (restarts) for (const machine of [b, c]) machine.kill();
      cluster.guarding = false;
      for (const machine of [ns, a]) machine.start();
      await world.sleep(1000);
      for (const machine of [b, c]) machine.start();
      await world.sleep(10_000);
      expect(cluster.record(shard)).toEqual(old);
      expect(cluster.count("metadata is older than what brokers know")).toBeGreaterThan(0);
      expect(stage.client.servers(shard)).not.toContain(a);

      ns.kill();
      ns.disk.setFile(metadataPath(DATA), latest);
      expect(await stage.verdict()).toEqual(["before", "not on a"]);
    })(),
  );

  it(
    "that is down keeps nobody from sending and reading",
    story(async (stage) => {
      const { a, ns, client, cluster, topic, world } = stage;
      const before = cluster.records;
      ns.cutPower();
      for (let count = 0; count < 10; count++) {
        await world.sleep(2000);
        expect(await stage.offer(a, `message ${count}`)).toMatchObject({ offset: count });
      }
      expect(await client.readAll(topic)).toHaveLength(10);
      await expect(a.roles!.nameServer.deleteTopic(topic.id)).rejects.toMatchObject({ code: "UNAVAILABLE" });
      await stage.verdict();
      await world.sleep(5000);
      expect(cluster.records).toEqual(before);
    }),
  );

  it(
    "whose disk fails says so once, and makes the failover when it can write again",
    story(async (stage) => {
      const { a, b, c, ns, cluster, world } = stage;
      await stage.send("before");
      for (let count = 0; count < 1000; count++) ns.disk.failNextWrite(/metadata/);
      a.kill();
      await world.sleep(5000);
      expect(cluster.count("A change to the cluster could not be stored")).toBe(1);
      ns.disk.clearFaults();
      await stage.ledBy(b, c);
      expect(await stage.verdict()).toEqual(["before"]);
    }),
  );

  it.each([1000, 3050, 6150, 20_000])("that was frozen for %i ms causes no failover when it thaws", (frozenMs) =>
    story(async (stage) => {
      const { ns, cluster, world } = stage;
      const before = cluster.records;
      ns.process!.freeze();
      await world.sleep(frozenMs);
      ns.process!.thaw();
      await world.sleep(8000);
      expect(cluster.records).toEqual(before);
      expect(cluster.count("A broker is down")).toBe(0);
    })(),
  );

  it(
    "that shares a broker's process grows into a cluster, and fails its own shard over",
    story(
      async (stage) => {
        const { a, b, c, ns } = stage;
        expect(a).toBe(ns);
        await stage.send("before");
        a.hangDisk();
        await stage.send("after");
        await stage.ledBy(b, c);
        a.cutPower();
        expect(await stage.verdict()).toEqual(["before", "after"]);
      },
      { combined: true },
    ),
  );
});
