import { expect, it, onTestFinished } from "vitest";
import { ElectedMetadata } from "../../../src/cluster/nameserver/metadata/elected-metadata.js";
import type { ElectionListener } from "../../../src/cluster/nameserver/store/election.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { silentLogger } from "../../../src/common/util/logger.js";

it("shows no name server as active when a standby hears neither from etcd nor from the active one", () => {
  let listener!: ElectionListener;
  const metadata = new ElectedMetadata({
    election: { start: (given) => (listener = given), resign() {}, close: () => Promise.resolve() },
    address: "standby:1",
    network: { dial: () => ({ send() {}, close() {} }) },
    clock: systemClock,
    logger: silentLogger,
    prepare: () => Promise.resolve(),
    newRegistry: () => expect.unreachable(),
  });
  onTestFinished(() => metadata.close());
  const active = () => metadata.nameServers.filter((one) => one.active).map(({ address }) => address);

  listener.members(["other:1", "standby:1"].map((address, index) => ({ address, active: index === 0, protocol: 1 })));
  expect(active()).toEqual(["other:1"]);
  listener.failed(new GantryError("UNAVAILABLE", "etcd has no quorum.", { hint: "Start it.", retryable: true }));
  expect(active()).toEqual([]);
  expect(metadata.nameServers).toHaveLength(2);
});
