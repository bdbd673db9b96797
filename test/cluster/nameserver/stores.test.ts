import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from "vitest";
import { EtcdValueSchema } from "../../../gen/gantry/store/v1/etcd_pb.js";
import { seizeEtcdStore } from "../../../src/server/node/etcd-access.js";
import { systemClock } from "../../../src/common/util/clock.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { randomId } from "../../../src/common/model/ids.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { openFileStore } from "../../../src/cluster/nameserver/store/file-store.js";
import { type Store, WRITES_PER_CHANGE_MAX } from "../../../src/cluster/nameserver/store/store.js";
import { EtcdStore } from "../../../src/cluster/nameserver/etcd/etcd-store.js";
import { type Etcd, keysUnder } from "../../../src/cluster/nameserver/etcd/etcd.js";
import { encode } from "../../../src/common/rpc/codec.js";
import { nodeDisk } from "../../../src/engine/log/disk/node-disk.js";
import { PATIENT, SLOW } from "../process-cluster.js";
import { makeAuthority } from "../../server/security/harness.js";
import { EtcdCluster } from "../../support/etcd-cluster.js";
import { makeTemporaryDirectory } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";

const change = (writes: Record<string, string | undefined>, expected: Record<string, number> = {}) => ({
  expected: new Map(Object.entries(expected)),
  writes: new Map(Object.entries(writes).map(([key, text]) => [key, text === undefined ? text : Buffer.from(text)])),
});
const textsOf = async (store: Store) =>
  Object.fromEntries((await store.list()).map(({ key, value }) => [key, Buffer.from(value).toString()]));
const put = (etcd: Etcd, key: string, value: Uint8Array) =>
  etcd.transact({ success: [{ kind: { case: "put", value: { key, value } } }] });

async function temporaryDirectory() {
  const folder = await makeTemporaryDirectory();
  onTestFinished(() => rm(folder, { recursive: true }));
  return folder;
}

/** `newPlace` gives a function that opens a store, on the same place each time. */
function behavesAsAStore(newPlace: () => Promise<() => Promise<Store>>) {
  it("writes all of a change or none, by the revisions that it expects", SLOW, async () => {
    const store = await (await newPlace())();
    expect([await store.list(), store.revision]).toEqual([[], 0]);
    expect(await store.commit(change({ a: "1", "b/ü": "" }, { a: 0 }))).toBe(1);
    expect(await store.commit(change({ a: "2", c: "2" }, { a: 0 }))).toBeUndefined();
    expect(await store.commit(change({ c: "2" }, { absent: 1 }))).toBeUndefined();
    expect(await store.commit(change({ a: undefined, c: "3" }, { a: 1, "b/ü": 1 }))).toBe(2);
    expect(await store.commit(change({ d: "4" }, { a: 1 }))).toBeUndefined();
    expect(await textsOf(store)).toEqual({ "b/ü": "", c: "3" });
  });

  it("lets one of many rivals win", SLOW, async () => {
    const store = await (await newPlace())();
    const revisions = await Promise.all([..."abcdefgh"].map((text) => store.commit(change({ key: text }, { key: 0 }))));
    expect(revisions.filter(Boolean)).toEqual([1]);
  });

  it("keeps its content and its count of changes, also after a delete, and refuses once closed", SLOW, async () => {
    const open = await newPlace();
    const store = await open();
    await store.commit(change({ kept: "1", gone: "1" }));
    await store.commit(change({ gone: undefined }));
    await store.close();
    await expect(store.commit(change({ late: "1" }))).rejects.toMatchObject({ code: "UNAVAILABLE" });
    const reopened = await open();
    expect([await textsOf(reopened), reopened.revision]).toEqual([{ kept: "1" }, 2]);
  });

  it("takes the largest change, and a replacement of more keys and bytes than any one request", SLOW, async () => {
    const open = await newPlace();
    const store = await open();
    const many = (count: number, bytes: number) =>
      Object.fromEntries(Array.from({ length: count }, (_, at) => [`${bytes}/${at}`, `${at}`.padEnd(bytes)]));
    expect(await store.commit(change(many(WRITES_PER_CHANGE_MAX, 16_000)))).toBe(1);
    const all = { ...many(2100, 10), ...many(100, 50_000) };
    await store.replace(change(all).writes as Map<string, Buffer>, 700);
    expect(await store.commit(change({ "10/0": "next" }, { "10/0": 700, "16000/0": 0 }))).toBe(701);
    expect(await textsOf(await open())).toEqual({ ...all, "10/0": "next" });
  });
}

describe("the store in a file", () =>
  behavesAsAStore(async () => {
    const path = join(await temporaryDirectory(), "metadata");
    return () => openFileStore(nodeDisk, path, silentLogger);
  }));

describeWith(["etcd", "etcdctl"], "the store in etcd", () => {
  let members: EtcdCluster;
  let etcd: Etcd;
  beforeAll(async () => void (etcd = (members = await EtcdCluster.start()).connect()), SLOW.timeout);
  afterAll(() => (etcd.close(), members.dispose()));

  /** A new term. It needs no lease, so that no test depends on how fast the machine is. */
  async function elect(prefix: string, through: Etcd = etcd) {
    const fence = { key: `${prefix}/election/active`, value: Buffer.from(randomId()), breaks: 0 };
    await put(etcd, fence.key, fence.value);
    const store = new EtcdStore(through, prefix, { ...fence, broken: () => void fence.breaks++ });
    await store.list();
    return Object.assign(store, { term: fence });
  }
  const withTransact = (transact: Etcd["transact"]) => ({ range: etcd.range.bind(etcd), transact }) as Etcd;

  behavesAsAStore(async () => {
    const prefix = `/${randomId()}`;
    return () => elect(prefix);
  });

  it("keeps clusters apart whose prefixes begin alike", SLOW, async () => {
    await (await elect("/alike-2")).commit(change({ a: "1" }));
    await (await elect("/alike/inner")).commit(change({ a: "1" }));
    expect(await textsOf(await elect("/alike"))).toEqual({});
  });

  it("refuses a deposed writer", SLOW, async () => {
    const old = await elect("/fenced");
    const next = await elect("/fenced");
    await expect(old.commit(change({ a: "1" }))).rejects.toMatchObject({ code: "UNAVAILABLE", outcomeUnknown: false });
    await expect(old.confirm()).rejects.toThrow("no longer the active one");
    await next.confirm();
    expect(await textsOf(next)).toEqual({});
  });

  it("writes once what is sent twice, and never what arrives late", SLOW, async () => {
    const sent = [];
    const twice = withTransact(async (one) => (sent.push(one), await etcd.transact(one), etcd.transact(one)));
    const store = await elect("/twice", twice);
    expect(await store.commit(change({ a: "1" }, { a: 0 }))).toBe(1);
    expect(await store.commit(change({ a: undefined }, { a: 1 }))).toBe(2);
    expect(await etcd.transact(sent[0])).toMatchObject({ succeeded: false });
    expect([await textsOf(store), store.term.breaks]).toEqual([{}, 0]);
  });

  it("ends its term over a write with no answer, which the next election fences", SLOW, async () => {
    let held;
    const lost = new GantryError("UNAVAILABLE", "No answer.", { outcomeUnknown: true });
    const store = await elect(
      "/unknown",
      withTransact((one) => ((held = one), Promise.reject(lost))),
    );
    await expect(store.commit(change({ a: "1" }))).rejects.toBe(lost);
    expect(store.term.breaks).toBe(1);
    await elect("/unknown");
    expect(await etcd.transact(held)).toMatchObject({ succeeded: false });
  });

  it("refuses a change past etcd's limits, and goes on", SLOW, async () => {
    const store = await elect("/limits");
    const keys = (count: number) => Object.fromEntries(Array.from({ length: count }, (_, at) => [at, ""]));
    for (const writes of [keys(128), { large: "x".repeat(1.5 * 2 ** 20) }])
      await expect(store.commit(change(writes))).rejects.toMatchObject({ code: "LIMIT_EXCEEDED" });
    expect(await store.commit(change(keys(127)))).toBe(1);
    expect(await store.commit(change({ large: "x".repeat(1.5 * 2 ** 20 - 2000) }))).toBe(2);
  });

  it("refuses a newer format, another program's value, and a replacement that was cut short", SLOW, async () => {
    await put(etcd, "/newer/metadata/cluster", encode(EtcdValueSchema, { format: 3 }));
    await expect(elect("/newer")).rejects.toMatchObject({ code: "FORMAT_UNSUPPORTED" });
    await put(etcd, "/stranger/metadata/cluster", Buffer.from("hello"));
    await expect(elect("/stranger")).rejects.toThrow("something that Gantry did not write");
    let left = 1;
    const dying = withTransact((one) => (left-- > 0 ? etcd.transact(one) : Promise.reject(new Error("killed"))));
    await expect((await elect("/cut", dying)).replace(new Map(), 1)).rejects.toThrow("killed");
    await expect(elect("/cut")).rejects.toThrow("was cut short");
  });

  it("hears of changes, and that a watch's start has been compacted", SLOW, async () => {
    const first = (await put(etcd, "/watched/a", Buffer.from("1"))).header!.revision;
    const news = (from: bigint) =>
      new Promise((resolve) => {
        const listener = { changed: () => resolve("changed"), ended: () => resolve("ended") };
        onTestFinished(etcd.watch(keysUnder("/watched"), from, listener));
      });
    expect(await news(first)).toBe("changed");
    await members.control(
      "compact",
      "--physical",
      String((await put(etcd, "/other", Buffer.alloc(0))).header!.revision),
    );
    await expect.poll(() => news(first), PATIENT).toBe("ended");
  });

  it.each(["frozen", "dead"])("moves past a member that is %s", SLOW, async (state) => {
    const client = members.connect();
    onTestFinished(() => client.close());
    await client.range({ key: "a" });
    const first = members.members[0]!;
    if (state === "frozen") first.freeze();
    else await first.kill();
    await expect.poll(() => put(client, "/past", Buffer.from(state)), PATIENT).toMatchObject({ succeeded: true });
    first.thaw();
  });
});

describeWith(["etcd", "etcdctl", "openssl"], "an etcd with TLS and authentication", () => {
  it("takes the right certificate and password, renews the token, and names what is wrong", SLOW, async () => {
    const folder = await temporaryDirectory();
    const authority = await makeAuthority(folder, "ca");
    const { tlsCert: etcdCert, tlsKey: etcdKey, tlsCa: etcdCa } = (await authority.issue("root")).files;
    const files = [`--cert-file=${etcdCert}`, `--key-file=${etcdKey}`, `--trusted-ca-file=${etcdCa}`];
    const members = await EtcdCluster.start({ members: 1, flags: [...files, "--client-cert-auth", "--bcrypt-cost=4"] });
    onTestFinished(() => members.dispose());
    const control = (words: string) =>
      members.control(`--cacert=${etcdCa}`, `--cert=${etcdCert}`, `--key=${etcdKey}`, ...words.split(" "));
    const commands = ["user add root:root", "user grant-role root root", "user add gantry:sécret", "role add gantry"];
    commands.push("role grant-permission gantry readwrite /gantry/ --prefix", "user grant-role gantry gantry");
    for (const words of [...commands, "auth enable"]) await control(words);

    const own = (await authority.issue("nobody")).files;
    const etcdPasswordFile = join(folder, "password");
    await writeFile(etcdPasswordFile, Buffer.from("\ufeffsécret\r\n\r\n", "utf16le"));
    const settings = { etcdCa, etcdCert: own.tlsCert, etcdKey: own.tlsKey, etcdUser: "gantry", etcdPasswordFile };
    const open = async (others = {}) => {
      const { store, release } = await seizeEtcdStore({ etcd: members.endpoints, ...settings, ...others }, systemClock);
      onTestFinished(release);
      return store;
    };
    const store = await open();
    // Deleting a user ends its tokens.
    await control("user delete gantry");
    await control("user add gantry:sécret");
    await control("user grant-role gantry gantry");
    await expect.poll(() => store.list(), PATIENT).toEqual([]);

    const wrong = { etcdPasswordFile: undefined, etcdPassword: "wrong" };
    await expect(open(wrong)).rejects.toMatchObject({ code: "UNAUTHENTICATED" });
    await expect(open({ etcdPrefix: "/other" })).rejects.toMatchObject({ code: "PERMISSION_DENIED" });
    await expect(open({ etcdKey })).rejects.toThrow("Cannot use --etcd-cert and --etcd-key");
    await expect(open({ etcdCa: etcdPasswordFile })).rejects.toThrow("Cannot use --etcd-ca");
    await expect(open({ etcdUser: undefined })).rejects.toThrow("without a user");
    const stranger = (await makeAuthority(folder, "stranger")).file;
    await expect(open({ etcdCa: stranger })).rejects.toThrow(/certificate/);
  });
});
