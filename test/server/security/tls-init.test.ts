import { execFileSync } from "node:child_process";
import { X509Certificate } from "node:crypto";
import { copyFile, mkdtemp, readdir, readFile, rm, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, expect, it, onTestFinished } from "vitest";
import { type ServerOptions, startServer } from "../../../src/server/server.js";
import { writeCertificate } from "../../../src/server/data/tls-directory.js";
import { GANTRY_COMMAND, makeTemporaryDirectory, RunningProcess } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { PrivateNetwork } from "../../support/private-network.js";
import { Clients, makeAuthority, outcome, writeClusterKey } from "./harness.js";

const folder = await makeTemporaryDirectory();
const clusterKey = await writeClusterKey(folder);
afterAll(() => rm(folder, { recursive: true }));

const newPath = async () => join(await mkdtemp(join(folder, "case-")), "tls");
/** With no PATH, so that it can use no other program. */
const init = (...args: string[]) =>
  new RunningProcess(process.execPath, [GANTRY_COMMAND, "tls", "init", ...args], { env: { PATH: "" } }).exited;

async function contents(directory: string): Promise<Record<string, string>> {
  const names = await readdir(directory);
  return Object.fromEntries(
    await Promise.all(names.map(async (name) => [name, await readFile(join(directory, name), "utf8")])),
  );
}

async function serve(options: ServerOptions, ca: () => Promise<string>) {
  const server = await startServer({ clusterKey, ...options });
  const clients = new Clients(server.address, { tls: { ca: await ca() } });
  onTestFinished(() => clients.close().then(() => server.close()));
  return clients;
}

it("writes an authority and a certificate for the hosts, with keys that only the user can read", async () => {
  const out = await newPath();
  const hosts = "Broker-A, 10.0.0.1,[2001:db8::1],::ffff:10.0.0.2,*.gantry.example.com,bücher.example.";
  expect(await init("--out", out, "--hosts", hosts)).toMatchObject({
    code: 0,
    stdout: expect.stringContaining(`--tls-dir ${out}`),
  });
  const files = await contents(out);
  expect(Object.keys(files).sort()).toEqual(["ca.key", "ca.pem", "node.key", "node.pem"]);
  const modeOf = async (name: string) => (await stat(join(out, name))).mode & 0o777;
  expect(await Promise.all(["", "ca.key", "node.key"].map(modeOf))).toEqual([0o700, 0o600, 0o600]);
  const [authority, node] = [new X509Certificate(files["ca.pem"]!), new X509Certificate(files["node.pem"]!)];
  expect([authority.ca, node.ca, node.verify(authority.publicKey)]).toEqual([true, false, true]);
  const names = ["broker-a", "b.gantry.example.com", "xn--bcher-kva.example", "localhost"];
  expect([...names, "broker-b"].filter((name) => node.checkHost(name))).toEqual(names);
  const addresses = ["10.0.0.1", "2001:db8::1", "::ffff:10.0.0.2", "127.0.0.1", "::1"];
  expect([...addresses, "10.0.0.3"].filter((address) => node.checkIP(address))).toEqual(addresses);
});

it("replaces nothing unless it is told to renew, and never the authority", async () => {
  const out = await newPath();
  await writeCertificate(out, { hosts: ["a"] });
  const first = await contents(out);
  expect((await init("--out", out, "--hosts", "b")).stderr).toMatch(/exists already.*--renew/s);
  expect(await contents(out)).toEqual(first);

  expect((await init("--out", out, "--hosts", "b", "--renew", "--days", "2")).code).toBe(0);
  const renewed = await contents(out);
  expect(renewed).toEqual({ ...first, "node.pem": expect.any(String), "node.key": expect.any(String) });
  const node = new X509Certificate(renewed["node.pem"]!);
  expect([node.checkHost("a"), node.checkHost("b")]).toEqual([undefined, "b"]);
  expect((Date.parse(node.validTo) - Date.now()) / 86_400_000).toBeCloseTo(2, 1);
  expect((await stat(join(out, "node.key"))).mode & 0o777).toBe(0o600);

  await rm(join(out, "ca.key"));
  await expect(writeCertificate(out, { hosts: ["b"], renew: true })).rejects.toThrow(/ca\.key.* is missing/);
  await expect(writeCertificate(await newPath(), { hosts: ["b"], renew: true })).rejects.toThrow(/is missing/);
  await writeFile(join(out, "ca.key"), renewed["node.key"]!);
  await expect(writeCertificate(out, { hosts: ["c"], name: "c" })).rejects.toThrow(/not an authority/);
});

it("refuses what no client would match, before it writes anything", async () => {
  const out = await newPath();
  for (const host of [
    "a:7440",
    "https://a",
    "a/b",
    "*",
    "*.local",
    "a b",
    "a..b",
    "10.1",
    "fe80::1%eth0",
    "a".repeat(64),
  ]) {
    await expect(writeCertificate(out, { hosts: [host] }), host).rejects.toThrow(/not a host name/);
  }
  for (const name of ["CA", "../node", ""]) {
    await expect(writeCertificate(out, { hosts: ["a"], name })).rejects.toThrow(/cannot name/);
  }
  expect((await init("--out", out, "--hosts", "")).code).toBe(2);
  await expect(stat(out)).rejects.toThrow(/ENOENT/);
});

it("issues certificates that work for mutual TLS, also with thousands of names", async () => {
  const tlsDir = await newPath();
  await writeCertificate(tlsDir, { hosts: Array.from({ length: 3000 }, (_, index) => `broker-${index}.example.com`) });
  await writeCertificate(tlsDir, { hosts: ["shop.example.com"], name: "shop" });
  const { "ca.pem": ca, "shop.pem": cert, "shop.key": key } = await contents(tlsDir);
  const clients = await serve({ tlsDir }, async () => ca!);
  await clients.root.access.createPrincipal({ name: "shop" });
  await clients.root.access.addCertificate({ principal: "shop", certificateName: "shop" });
  expect(await clients.connect({ tls: { ca, cert, key } }).access.whoAmI()).toMatchObject({ name: "shop" });
});

it("makes a lone server's --tls-dir at its first start, and keeps it after that", async () => {
  const tlsDir = await newPath();
  const ca = () => readFile(join(tlsDir, "ca.pem"), "utf8");
  expect(await outcome((await serve({ tlsDir, advertise: "gantry.invalid:1" }, ca)).root.access.whoAmI())).toBe("OK");
  const first = await contents(tlsDir);
  expect(new X509Certificate(first["node.pem"]!).checkHost("gantry.invalid")).toBeDefined();
  await serve({ tlsDir }, ca);
  expect(await contents(tlsDir)).toEqual(first);
  await rm(join(tlsDir, "node.pem"));
  await expect(startServer({ tlsDir })).rejects.toThrow(/^--tls-dir: .* does not exist/);
});

describeWith(["openssl"], "beside OpenSSL", () => {
  it("passes its strict check, as a server and as a client", async () => {
    const { ca, cert } = await writeCertificate(await newPath(), { hosts: ["a"] });
    for (const purpose of ["sslserver", "sslclient"]) {
      const args = ["verify", "-x509_strict", "-purpose", purpose, "-CAfile", ca, cert];
      expect(execFileSync("openssl", args, { encoding: "utf8" })).toMatch(/: OK/);
    }
  });

  it("gives way to the user's own certificate, and leaves the user's authority alone", async () => {
    const [tlsDir, authority] = [await newPath(), await makeAuthority(folder, "own")];
    const { tlsCert, tlsKey } = (await authority.issue("node")).files;
    const clients = await serve({ tlsDir, tlsCert, tlsKey }, async () => authority.pem);
    expect(await outcome(clients.root.access.whoAmI())).toBe("OK");
    await expect(stat(tlsDir)).rejects.toThrow(/ENOENT/);
    const out = join(tlsDir, "..");
    for (const end of ["pem", "key"]) await copyFile(join(folder, `own.${end}`), join(out, `ca.${end}`));
    await expect(writeCertificate(out, { hosts: ["a"] })).rejects.toThrow(/not an authority/);
  });
});

describeWith(["root", "ip"], "beyond loopback", () => {
  it("runs a cluster without TLS where every process allows that by name", async () => {
    const network = await PrivateNetwork.start([["names"], ["a"]]);
    onTestFinished(() => network.close());
    const env = { GANTRY_ALLOW_PLAINTEXT: "true", GANTRY_CLUSTER_KEY: clusterKey, GANTRY_SERVER: "names:7440" };
    const run = (line: string, more = {}) =>
      network.spawn(GANTRY_COMMAND, line.split(" "), { env: { ...env, ...more } });
    run("nameserver --data names --listen names:7440");
    await run("broker --name a --data a --nameserver names:7440 --listen a:7440").waitFor("stdout", /listening/);
    const GANTRY_TOKEN = (await run("token bootstrap").exited).stdout.trim();
    expect((await run("topic create orders", { GANTRY_TOKEN }).exited).code).toBe(0);
    const send = run("send orders hello --allow-plaintext", { GANTRY_TOKEN, GANTRY_ALLOW_PLAINTEXT: "false" });
    expect((await send.exited).stdout).toMatch(/^Sent/);
  });
});
