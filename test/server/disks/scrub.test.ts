import { expect, test } from "vitest";
import { scrub } from "../../../src/cluster/replica/repair/scrub.js";
import { ShardEngine } from "../../../src/engine/shard/shard-engine.js";
import { verifyShard } from "../../../src/engine/offline/verify-shard.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { damage, files, fill, HOUR, SECOND, SEGMENT, useShards } from "../../engine/shard/helpers.js";
import { ManualClock } from "../../support/manual-clock.js";
import { SHARD_ID } from "../../support/shard-harness.js";

const open = useShards();

test("the scrub keeps to its pace, rests, and starts again", async () => {
  const clock = new ManualClock();
  let mebibytes = 0;
  async function* check() {
    for (let count = 0; count < 20; count++) yield await Promise.resolve((mebibytes++, 2 ** 20));
  }
  const scrubbing = scrub({ check }, clock, silentLogger, 0);
  const seen = [];
  for (const ms of [2 * SECOND, HOUR, 6 * HOUR]) seen.push(await clock.advance(ms).then(() => mebibytes));
  scrubbing.cancel();
  await clock.advance(7 * HOUR);
  expect([...seen, mebibytes]).toEqual([8, 20, 40, 40]);
});

test("a pass meets what has rotted since the start: in the open segment, an index file and both snapshots", async () => {
  const h = await open();
  const topic = await h.topic();
  await fill(h, topic, 3);
  await h.send(topic, ["the newest"]);
  await h.stop();
  const { simulated: disk, directory, clock } = h;
  const engine: ShardEngine = await ShardEngine.open({
    ...{ id: SHARD_ID, disk, directory, clock, logger: silentLogger, segmentBytes: SEGMENT },
    synced: () => engine.commit(engine.log.syncedPosition),
    failed: () => undefined,
  });
  await engine.lead({
    epoch: 9,
    appended: () => undefined,
    allowsFormat: () => true,
    mayRemove: () => true,
    topics: () => [],
  });
  const file = damage(disk, "the newest");
  for (const path of [...files(disk, ".snapshot"), files(disk, ".index")[0]])
    disk.flipBit(path, (disk.getFile(path).length - 9) * 8);
  for await (const _ of engine.check());
  await clock.advance(SECOND);
  expect(engine.log.damage).toMatchObject([{ file }]);
  await engine.close();
  const { findings } = await verifyShard({ disk, directory, id: SHARD_ID });
  expect(findings.map((one) => one.file)).toEqual([file, directory]);
  expect(files(disk, ".snapshot")).toHaveLength(2);
});
