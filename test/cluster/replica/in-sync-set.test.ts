import { describe, expect, it } from "vitest";
import { Replication } from "../../../gen/gantry/peer/v1/replication_pb.js";
import { PROTOCOL } from "../../../src/common/model/cluster/protocol.js";
import type { GantryError } from "../../../src/common/model/errors.js";
import type { Machine } from "../../system/simulation/machine.js";
import { without } from "../../system/simulation/mutants.js";
import { type Stage, story } from "../../system/simulation/stage.js";
import { Process } from "../../system/simulation/world.js";

const UNKNOWN = { outcomeUnknown: true };

/** Dials the leader in the name of `follower`, says that it has synced up to `synced`, and returns the refusal. */
function impersonate(stage: Stage, follower: Machine, claims: object, synced: number): Promise<GantryError> {
  const { a, cluster, shard, world } = stage;
  const log = stage.logOf(follower);
  const { clusterId, nameServer } = a.roles!;
  const { directoryId } = nameServer.broker(follower.name)!;
  const truth = {
    protocol: PROTOCOL,
    clusterId,
    shard,
    broker: follower.name,
    directoryId,
    epochs: [...log.epochStarts()],
    end: log.endPosition,
  };
  return new Promise((closed) => {
    const network = stage.network.from(cluster.add("mock"), new Process(world));
    const link = network.dial(a.name, Replication.method.follow, { message: () => undefined, closed });
    link.send({ step: { case: "hello", value: { copy: { ...truth, ...claims }, epoch: log.lastEpoch } } });
    link.send({ step: { case: "confirm", value: { synced, whole: true } } });
  });
}

/** The story must hold, and must fail with the rule taken out. */
function itTakesRule(rule: string, title: string, tell: () => Promise<void>): void {
  it(title, async () => {
    await tell();
    await expect(without(rule, tell)).rejects.toThrow(/could lead shard|expected/);
  });
}

describe("the in-sync set", () => {
  itTakesRule(
    "waiting-for-a-proposed-replica",
    "counts a replica from the moment the leader asks to add it, though no answer comes",
    story(async (stage) => {
      const { a, b, c, ns, network } = stage;
      b.kill();
      await stage.inSync(a, c);
      await stage.send("without b");
      network.stall(
        ({ from, to, step }) =>
          from === ns.name &&
          to === a.name &&
          step === "change" &&
          stage.cluster.record(stage.shard).inSync.length === 3,
      );
      b.start();
      await stage.inSync(a, b, c);
      expect(a.replica(stage.shard)!.record.inSync).not.toContain(b.name);
      network.isolate(a.name, [b.name]);
      expect(await stage.offer(a, "not on b", 1000)).toMatchObject(UNKNOWN);
      for (const machine of [a, c]) machine.kill();
      await stage.world.until("b to be named", () => stage.leader === b);
      network.heal();
      expect(await stage.verdict()).toContain("without b");
    }),
  );

  itTakesRule(
    "waiting-until-a-smaller-set-is-stored",
    "waits for a lost follower until the smaller set is stored",
    story(async (stage) => {
      const { a, b, c, network } = stage;
      await stage.send("before");
      const release = network.stall(({ step }) => step === "swap");
      b.kill();
      let answered = false;
      const sent = stage.offer(a, "waits", 10_000).finally(() => (answered = true));
      await stage.world.sleep(1500);
      expect(answered).toBe(false);
      release();
      expect(await sent).toMatchObject({ offset: 1 });
      await stage.inSync(a, c);
    }),
  );

  it(
    "never shrinks below two: sends wait, then fail naming the broker, then resume",
    story(async (stage) => {
      const { a, b, c, world } = stage;
      c.kill();
      await stage.inSync(a, b);
      await stage.send("on two");
      b.kill();
      const startMs = world.nowMs;
      const named = { code: "UNAVAILABLE", retryable: true, reason: expect.stringContaining(`broker "${b.name}"`) };
      expect(await stage.offer(a, "waited", 10_000)).toMatchObject({ ...named, outcomeUnknown: true });
      expect(world.nowMs - startMs).toBeGreaterThan(2000);
      expect(await stage.offer(a, "refused")).toMatchObject({ ...named, outcomeUnknown: false });
      await world.sleep(10_000);
      expect(stage.cluster.record(stage.shard)).toMatchObject({ leader: a.name, inSync: [a.name, b.name] });
      b.start();
      await stage.send("resumed");
      expect(await stage.verdict()).toEqual(["on two", "waited", "resumed"]);
    }),
  );

  it(
    "swaps a learner in for the follower that it was waiting for",
    story(async (stage) => {
      const { a, b, c } = stage;
      c.kill();
      await stage.inSync(a, b);
      await stage.send("without c");
      b.kill();
      expect(await stage.offer(a, "waited", 10_000)).toMatchObject(UNKNOWN);
      c.start();
      await stage.inSync(a, c);
      await stage.send("without b");
      a.cutPower();
      b.start();
      await stage.ledBy(c);
      expect(await stage.verdict()).toEqual(["without c", "waited", "without b"]);
    }),
  );

  it(
    "elects nobody from outside it, however long its members are away",
    story(async (stage) => {
      const { a, b, c, world } = stage;
      c.kill();
      await stage.inSync(a, b);
      await stage.send("not on c");
      for (const machine of [a, b]) machine.cutPower();
      c.start();
      await world.sleep(15_000);
      expect(stage.leader).not.toBe(c);
      expect(await stage.verdict()).toEqual(["not on c"]);
    }),
  );

  it.each([
    ["disk hangs", (stage: Stage) => stage.b.hangDisk()],
    [
      "link breaks each time that it dials",
      ({ network, b, world }: Stage) => {
        network.stall(({ to, step }) => to === b.name && step === "bytes");
        const reset = () => {
          for (const end of network.ends) if (end.host === b && end.method.localName === "follow") end.reset();
          timer = world.after(200, reset);
        };
        let timer = world.after(0, reset);
        return () => (timer.cancel(), network.heal());
      },
    ],
  ])("drops a follower whose %s, and keeps it out", (_, injectFault) =>
    story(async (stage) => {
      const { a, c, world } = stage;
      const heal = injectFault(stage);
      expect(await stage.offer(a, "waited", 4000)).toMatchObject({ offset: 0 });
      for (let count = 1; count <= 8; count++) {
        await world.sleep(500);
        expect(await stage.offer(a, `prompt ${count}`)).toMatchObject({ offset: count });
      }
      await stage.inSync(a, c);
      heal();
      expect(await stage.verdict()).toHaveLength(9);
    })(),
  );

  it(
    "takes no word from a replica that claims more than exists, or is of another cluster or directory",
    story(async (stage) => {
      const { a, b, network } = stage;
      await stage.send("before");
      network.isolate(b.name, [a.name]);
      network.stall(({ step }) => step === "swap");
      const sent = stage.offer(a, "not on b", 2000);
      await stage.world.sleep(100);
      const end = stage.logOf(a).endPosition;
      expect((await impersonate(stage, b, { end: end + 1000 }, end)).reason).toMatch(/claims \d+ bytes/);
      expect((await impersonate(stage, b, { clusterId: "0".repeat(16), end }, end)).reason).toMatch(/another cluster/);
      expect((await impersonate(stage, b, { directoryId: "0".repeat(16), end }, end)).reason).toMatch(/data directory/);
      expect((await impersonate(stage, b, { broker: "stranger", end }, end)).reason).toMatch(/"stranger"/);
      expect((await impersonate(stage, b, {}, end + 1000)).reason).toMatch(/was sent only/);
      expect(await sent).toMatchObject(UNKNOWN);
      network.heal();
      await stage.verdict();
    }),
  );
});
