import { expect, onTestFinished, test } from "vitest";
import { connect } from "../../../src/client/index.js";
import { GantryError, withOutcome } from "../../../src/common/model/errors.js";
import { errorToStatus } from "../../../src/common/rpc/status.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { shardMissing } from "../../../src/cluster/replica/replica.js";
import * as errors from "../../../src/engine/log/disk/storage-errors.js";
import { startNode } from "../../../src/server/node/start-node.js";
import { toStatus } from "../../../src/server/rocketmq/grpc/status.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";

const DATA = "/srv/private-place";
const FILE = `${DATA}/shards/0/0000000000000000.log`;
const systemError = Object.assign(new Error(`EIO: i/o error, open '${FILE}'`), { code: "EIO", path: FILE });

test.each([
  ["a damaged file", errors.fileDamaged(FILE, "it is empty")],
  ["a newer format", errors.formatUnsupported(FILE, 9, 2)],
  ["another shard's file", errors.wrongShard(FILE, 1, 0)],
  ["a full disk", errors.diskFull(FILE)],
  ["a failed disk", withOutcome(errors.storageFailed(systemError, FILE, false), true)],
  ["a missing shard", shardMissing(`${DATA}/shards/0`)],
  ["an unforeseen failure of a file", GantryError.from(systemError)],
])("the error for %s has the path for the server's log, and not for a caller", (_, error) => {
  const { details, metadata } = errorToStatus(error);
  const sent = [details, ...Object.values(metadata.getMap()), toStatus(error).message].join("\n");
  expect(error.message).toContain(DATA);
  expect(sent).toContain(error.hint);
  expect(sent).not.toContain("private-place");
});

test("a caller whose write meets a failed disk is told the cause, and not where the data is", async () => {
  const disk = new SimulatedDisk({ seed: 1 });
  const lock = () => Promise.resolve({ release: () => Promise.resolve() });
  const node = await startNode({ data: DATA, disk, clock: systemClock, lock });
  const client = connect(node.address);
  onTestFinished(() => client.close().then(() => node.close()));
  await client.admin.createTopic({ name: "orders" });
  await client.producer().send("orders", { body: "paid" });

  // A purge is not repeated after an unknown outcome, so its caller sees the failure.
  disk.failNextSync(/\.log/);
  const failure = await client.admin.purgeTopic("orders").catch((error: GantryError) => error);

  expect(failure).toMatchObject({ message: expect.stringContaining("storage failed with EIO") });
  expect(failure).toMatchObject({ message: expect.not.stringContaining("private-place") });
});
