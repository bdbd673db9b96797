// What each setting may hold. Every source gives text, so one parser for each setting serves them all.
import { homedir } from "node:os";
import { checkName } from "../../common/model/names.js";
import { isSegmentSize, type SettingName, SHARDS_MAX } from "./config-settings.js";
import { badValue, parseAddress, parseBoolean, parseChoice, parseInteger, parseSize } from "./config-values.js";
import { parseEtcdEndpoints, parseEtcdPrefix } from "./etcd-settings.js";

const REPLICAS_MAX = 1024;

function parsePath(text: string): string {
  if (text.trim() === "" || text.includes("\0")) throw badValue(text, "is not a path", "Name a file or directory.");
  return text.replace(/^~(?=$|[/\\])/, homedir);
}

function parseSegmentSize(text: string): number {
  const bytes = parseSize(text);
  if (isSegmentSize(bytes)) return bytes;
  throw badValue(text, "cannot be a segment's size", "Use a multiple of 8KiB from 64KiB to 1GiB, such as 16MiB.");
}

function parseBrokerName(text: string): string {
  checkName("broker", text.trim());
  return text.trim();
}

function parseZone(text: string): string {
  if (/^[\w./-]{1,127}$/.test(text.trim())) return text.trim();
  throw badValue(text, "is not a zone's name", 'Use 1 to 127 letters, digits, ".", "_", "/" or "-".');
}

function parseDialable(text: string): string {
  const address = parseAddress(text);
  if (!/:0+$/.test(address)) return address;
  throw badValue(text, "cannot be dialled", "Give a port above 0.");
}

function parseAdvertised(text: string): string {
  const address = parseDialable(text);
  if (!/^(0\.0\.0\.0|\[::\]):/.test(address)) return address;
  throw badValue(text, "cannot be dialled from another machine", "Give this machine's own name or IP address.");
}

function parseReplicas(text: string): number {
  if (/^all$/i.test(text.trim())) return Infinity;
  if (/\d/.test(text)) return parseInteger(text, 1, REPLICAS_MAX);
  throw badValue(text, "is not a number of copies", "Write a number such as 3, or all for one on every broker.");
}

function parseHttp(text: string): string {
  if (/^(off|false|no|none)$/i.test(text.trim())) return "off";
  return /^auto$/i.test(text.trim()) ? "auto" : parseAddress(text);
}

function parseHostName(text: string): string {
  if (/^[\w.-]{1,253}$/.test(text.trim())) return text.trim();
  throw badValue(text, "is not a host name", "Write it with no scheme or port, such as gantry.example.com.");
}

export const PARSERS = {
  name: parseBrokerName,
  data: parsePath,
  listen: parseAddress,
  http: parseHttp,
  httpHosts: (text: string) => text.split(",").map(parseHostName),
  nameserver: (text: string) => text.split(",").map(parseDialable),
  etcd: parseEtcdEndpoints,
  etcdPrefix: parseEtcdPrefix,
  etcdUser: (text: string) => text.trim(),
  etcdPasswordFile: parsePath,
  etcdCa: parsePath,
  etcdCert: parsePath,
  etcdKey: parsePath,
  advertise: parseAdvertised,
  zone: parseZone,
  replicas: parseReplicas,
  rocketmq: parseAddress,
  rocketmqIgnoreNamespaces: (text: string) => text.split(",").map((name) => name.trim()),
  segmentSize: parseSegmentSize,
  shards: (text: string) => parseInteger(text, 1, SHARDS_MAX),
  autoCreateTopics: parseBoolean,
  clusterKey: parsePath,
  tlsDir: parsePath,
  tlsCert: parsePath,
  tlsKey: parsePath,
  tlsCa: parsePath,
  tlsRequireClientCert: parseBoolean,
  insecure: parseBoolean,
  allowPlaintext: parseBoolean,
  logLevel: (text: string) => parseChoice(text, ["debug", "info", "warn", "error", "silent"] as const),
  logFormat: (text: string) => parseChoice(text, ["auto", "text", "json"] as const),
} satisfies Record<SettingName, (text: string) => unknown>;

/** Where a command takes one of these, it has a default or must be given. */
export const REQUIRED = [
  "name",
  "data",
  "listen",
  "http",
  "nameserver",
  "segmentSize",
  "autoCreateTopics",
  "logLevel",
  "logFormat",
] as const;

type Parsed = { [Name in SettingName]: ReturnType<(typeof PARSERS)[Name]> };

export type Settings = Partial<Parsed> & Pick<Parsed, (typeof REQUIRED)[number]>;
