import { expect, test } from "vitest";
import { formatMessageId } from "../../../../src/common/model/ids.js";
import { copyOf, findBodies, range, useShards } from "../helpers.js";

const open = useShards();

test("new shards, and copies of one directory, share no message id", async () => {
  const ids: string[] = [];
  for (const _ of range(3)) {
    const h = await open();
    const topic = await h.topic();
    const first = formatMessageId((await h.send(topic, ["first"]))[0]!);
    ids.push(first);
    await h.stop();
    const image = h.simulated;
    for (const _ of range(3)) {
      h.disk = await copyOf(image);
      await h.start();
      const [receipt] = await h.send(topic, ["next"]);
      // The harness gives each start an epoch of its own, which two clusters would not.
      ids.push(formatMessageId({ ...receipt!, epoch: 2 }));
      expect(await findBodies(h, topic, { by: { case: "id", value: first } })).toEqual(["first"]);
      await h.stop();
    }
  }
  expect(new Set(ids).size).toBe(12);
});
