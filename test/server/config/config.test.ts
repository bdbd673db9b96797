import { readFile, rm, writeFile } from "node:fs/promises";
import { availableParallelism } from "node:os";
import { join, resolve } from "node:path";
import { afterAll, expect, it } from "vitest";
import { SETTINGS, flagOf, settingsTakenBy, variableOf } from "../../../src/server/config/config-settings.js";
import { loadConfig, loadDataDirectory } from "../../../src/server/config/config.js";
import { checkServerOptions } from "../../../src/server/config/server-options.js";
import { PROJECT_ROOT, makeTemporaryDirectory } from "../../support/gantry-process.js";

const folder = await makeTemporaryDirectory();
afterAll(() => rm(folder, { recursive: true }));

async function load(content: string | Buffer, flags = {}, environment = {}) {
  const config = join(folder, "settings");
  await writeFile(config, content);
  return loadConfig("serve", { flags: { config, ...flags }, environment });
}

it("needs no settings", async () => {
  expect(await load("# Nothing yet.\n{}")).toEqual({
    data: resolve("gantry-data"),
    listen: "127.0.0.1:7440",
    http: "auto",
    segmentBytes: 16 * 2 ** 20,
    autoCreateTopics: true,
    logLevel: "info",
    logFormat: "auto",
  });
});

it("puts a flag over the environment, and that over the file", async () => {
  const environment = { GANTRY_SHARDS: "3", GANTRY_LOG_LEVEL: "error", GANTRY_LISTEN: "", GANTRY_PORT: "tcp://x" };
  const config = await load("shards: 2\nlogLevel: warn\nlisten: localhost:1", { shards: "4" }, environment);
  expect(config).toMatchObject({ shards: 4, logLevel: "error", listen: "localhost:1" });
});

it("takes a list of origins from the file, the environment or a flag", async () => {
  const httpOrigins = ["https://a.example", "http://localhost:5173"];
  expect(await load(`httpOrigins: ${httpOrigins.join()}`)).toMatchObject({ httpOrigins });
  expect(await load(JSON.stringify({ httpOrigins }))).toMatchObject({ httpOrigins });
  expect(await load(`httpOrigins:\n- ${httpOrigins.join("\n- ")}`)).toMatchObject({ httpOrigins });
  expect(await load("{}", {}, { GANTRY_HTTP_ORIGINS: httpOrigins.join(", ") })).toMatchObject({ httpOrigins });
  await expect(load("{}", { httpOrigins: "*" })).rejects.toThrow(/--http-origins.*not an origin/);
});

const YAML = "data: 010\nsegmentSize: 1MiB\nautoCreateTopics: false\n";

it.each([
  ["YAML", YAML],
  ["JSON", '{\n\t"data": "010",\n\t"segmentSize": 1048576,\n\t"autoCreateTopics": false,\n\t"advertise": null\n}'],
  [
    "JSON with a comment",
    '// Ours.\n{"data": "010", "segmentSize": "1MiB", "autoCreateTopics": false, "shards": 1.0,}',
  ],
  ["text pasted from a page", `\`\`\`yaml\n${YAML.replaceAll(" ", "\u00a0")}\`\`\`\n`],
  ["a BOM and CRLF", `\ufeff${YAML.replaceAll("\n", "\r\n")}`],
  ["UTF-16", Buffer.from(`\ufeff${YAML}`, "utf16le")],
  ["other spellings", "---\nDATA: '010'\nsegment-size: 1 mib\nauto_create_topics: No\nshards:\n"],
])("reads %s, with paths from the file's folder", async (_, content) => {
  expect(await load(content)).toMatchObject({
    data: join(folder, "010"),
    segmentBytes: 2 ** 20,
    autoCreateTopics: false,
  });
});

it.each([
  ["data: a\nsegmentSise: 1MiB", /line 2: there is no setting "segmentSise". Did you mean "segmentSize"/],
  ["data:", /data: it is empty/],
  ...["", " \n", "# Production\n", "---\n", "null", "\ufeff"].map((content) => [content, /holds no settings/]),
  ["tlsRequireClientCert:", /tlsRequireClientCert: it is empty/],
  ["dataDir: a", /Did you mean "data"/],
  ["log-level: info\nlogLevel: warn", /line 2: logLevel is set twice/],
  ["segmentSize: 16M", /line 1, segmentSize: "16M" is ambiguous/],
  ["segmentSize: 16MB", /multiple of 8KiB/],
  ["advertise: 0.0.0.0:7440", /cannot be dialled/],
  ["listen: 7440", /has no host/],
  ["data: [a, b]", /line 1: data takes no list/],
  ["httpHosts: [[a]]", /not nested/],
  ["log:\n  level: info", /not nested/],
  ['{"data": "a"', /not valid YAML or JSON/],
  ["data=a", /no keys and values/],
  [Buffer.from("data: café", "latin1"), /UTF-8/],
  [Buffer.from("data: a", "utf16le"), /UTF-8/],
])("refuses %j", async (content, message) => {
  await expect(load(content)).rejects.toThrow(message);
});

it.each(["0.0.0.0:7440", "[::]:7440", "host:0"])("refuses to advertise %s from a program too", (address) => {
  for (const option of ["advertise", "rocketmqRemotingAdvertise"])
    expect(() => checkServerOptions({ [option]: address })).toThrow(/others can dial/);
});

it("refuses a blank path to etcd's authority, which would turn TLS off", async () => {
  const config = join(folder, "etcd");
  await writeFile(config, "etcd: 127.0.0.1:2379\netcdCa:");
  await expect(loadConfig("nameserver", { flags: { config }, environment: {} })).rejects.toThrow(/etcdCa: it is empty/);
});

it("refuses an empty value from any source, unless the setting's default can do no harm", async () => {
  const harmless = [
    "listen",
    "advertise",
    "httpHosts",
    "httpOrigins",
    "rocketmq",
    "rocketmqRemoting",
    "rocketmqRemotingAdvertise",
    "segmentSize",
    "shards",
    "cores",
    "insecure",
    "logLevel",
    "logFormat",
  ];
  const config = join(folder, "blank");
  for (const command of ["serve", "nameserver", "broker"] as const) {
    for (const name of settingsTakenBy(command).filter((one) => !harmless.includes(one))) {
      const flags = name.startsWith("etcd") && name !== "etcd" ? { etcd: "127.0.0.1:1" } : {};
      await writeFile(config, `${name}:`);
      for (const [origin, sources] of [
        [variableOf(name), { flags, environment: { [variableOf(name)]: "" } }],
        [flagOf(name), { flags: { ...flags, [name]: " " }, environment: {} }],
        [`line 1, ${name}`, { flags: { ...flags, config }, environment: {} }],
      ] as const)
        await expect(loadConfig(command, sources)).rejects.toThrow(`${origin}: it is empty.`);
    }
  }
  await expect(loadConfig("serve", { flags: {}, environment: { GANTRY_CONFIG: "" } })).rejects.toThrow(
    /^GANTRY_CONFIG/,
  );
  expect(await load("{}", { data: "/given" }, { GANTRY_DATA: "" })).toMatchObject({ data: resolve("/given") });
});

it("finds a server's data directory as the server would, and does not guess a broker's", async () => {
  const config = join(folder, "broker");
  await writeFile(config, "name: a\nnameserver: n:1\ndata: here");
  expect(await loadDataDirectory({ flags: {}, environment: { GANTRY_CONFIG: config } })).toBe(join(folder, "here"));
  expect(await loadDataDirectory({ flags: { config }, environment: { GANTRY_DATA: "there" } })).toBe(resolve("there"));
  expect(await loadDataDirectory({ flags: {}, environment: {} })).toBe(resolve("gantry-data"));
  await expect(loadDataDirectory({ flags: {}, environment: { GANTRY_DATA: "" } })).rejects.toThrow(/it is empty/);
  await writeFile(config, "name: a\nnameserver: n:1");
  await expect(loadDataDirectory({ flags: { config }, environment: {} })).rejects.toThrow("--data is required");
});

it("takes a number of cores, or all, and refuses anything else", async () => {
  expect(await load("cores: 4")).toMatchObject({ cores: 4 });
  expect(await load("cores: All")).toMatchObject({ cores: Math.min(availableParallelism(), 64) });
  for (const text of ["0", "65", "1.5", "many"]) await expect(load(`cores: ${text}`)).rejects.toThrow(", cores: ");
});

it("names every setting that is missing or wrong", async () => {
  await expect(loadConfig("broker", { flags: { name: "a", listen: "x" }, environment: {} })).rejects.toThrow(
    /^--data is required. --nameserver is required. --listen: "x" is not an address/,
  );
});

it("names the flag or variable that is wrong", async () => {
  await expect(load("{}", { shards: "0" })).rejects.toThrow(/^--shards: "0"/);
  await expect(load("{}", {}, { GANTRY_LOG_LEVEL: "loud" })).rejects.toThrow(/^GANTRY_LOG_LEVEL: "loud"/);
  await expect(load("{}", {}, { GANTRY_LISTN: "x" })).rejects.toThrow(/Did you mean GANTRY_LISTEN/);
  await expect(load("{}", { config: join(folder, "absent") })).rejects.toThrow(/does not exist/);
});

it("has every setting in the manual, whose example loads", async () => {
  const manual = await readFile(join(PROJECT_ROOT, "docs/configuration.md"), "utf8");
  for (const name of Object.keys(SETTINGS))
    expect(manual).toMatch(new RegExp(`${name}.*${flagOf(name)}.*${variableOf(name)}`));
  const mayBeBlank = Object.entries(SETTINGS).flatMap(([name, row]) => ("mayBeBlank" in row ? [name] : []));
  const listed = /Only for (.*?) do they count as unset/s.exec(manual)![1]!.match(/(?<=`)\w+(?=`)/g)!;
  expect(listed.sort()).toEqual(mayBeBlank.sort());
  expect(await load(/```yaml\n(.*?)```/s.exec(manual)![1]!)).toMatchObject({ autoCreateTopics: false });
});
