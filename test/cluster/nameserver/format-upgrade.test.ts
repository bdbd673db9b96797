import { create } from "@bufbuild/protobuf";
import { expect, it, onTestFinished } from "vitest";
import { BrokerRecordSchema } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { openFileStore } from "../../../src/cluster/nameserver/store/file-store.js";
import { formatRefusal, raiseFormat } from "../../../src/cluster/nameserver/metadata/format-upgrade.js";
import { NameServer } from "../../../src/cluster/nameserver/name-server.js";
import { StoredMetadata } from "../../../src/cluster/nameserver/metadata/stored-metadata.js";
import { SimulatedDisk } from "../../support/simulated-disk.js";

/** A cluster of format version 1, with one upgraded broker. */
async function oldCluster() {
  const disk = new SimulatedDisk({ seed: 1 });
  await disk.makeDirectory("/data");
  const metadata = await StoredMetadata.load(await openFileStore(disk, "/data/metadata", silentLogger));
  onTestFinished(() => metadata.close());
  const nameServer = new NameServer(metadata, silentLogger, () => Promise.resolve([]));
  await nameServer.claim("0123456789abcdef", 1);
  const record = (name: string, protocol: number, state = {}) =>
    metadata.change(() => ({ result: undefined, put: [create(BrokerRecordSchema, { name, protocol, ...state })] }));
  await record("a", 2, { live: true });
  return { metadata, nameServer, record };
}

it("waits for an older broker that is down, but not for one that is removed", async () => {
  const { metadata, nameServer, record } = await oldCluster();
  await record("b", 1, { live: false });
  expect([await raiseFormat(metadata), nameServer.allowsFormat(2)]).toEqual([false, false]);
  expect(formatRefusal(metadata.catalog, 1, "b")).toBeUndefined();
  await record("b", 1, { removed: true });
  expect([await raiseFormat(metadata), nameServer.allowsFormat(2)]).toEqual([true, true]);
  expect(formatRefusal(metadata.catalog, 1, "b")).toMatchObject({ code: "PROTOCOL_UNSUPPORTED" });
});

it("waits for an older name server", async () => {
  const { metadata } = await oldCluster();
  metadata.nameServers = [{ address: "old:7440", active: false, protocol: 1 }];
  expect(await raiseFormat(metadata)).toBe(false);
});

it("does not rise if its directory cannot be marked, or an older broker joins meanwhile", async () => {
  const { metadata, nameServer, record } = await oldCluster();
  await expect(raiseFormat(metadata, () => Promise.reject(new Error("full")))).rejects.toThrow("full");
  await raiseFormat(metadata, () => record("b", 1));
  expect(nameServer.formatVersion).toBe(1);
});
