// The kinds of value that a server setting can hold.
import { availableParallelism, homedir } from "node:os";
import * as check from "../../common/model/check.js";
import { checkName } from "../../common/model/names.js";
import { checkedAddress, isWildcard, parseAddress } from "../../common/rpc/address.js";
import { badValue, parseBoolean, parseChoice, parseInteger, parseSize } from "../../common/model/quantities.js";

export interface SettingType<Value> {
  /** How the help names the value. */
  readonly placeholder: string;
  /** The file, the environment and the flags all give text, so one parser serves them all. */
  parse(text: string): Value;
  /** A relative path in a config file starts from that file's folder. */
  readonly isPath?: boolean;
  /** It takes items with commas between them, and in a config file also a list. */
  readonly isList?: boolean;
}

/** A type that `startServer` can take too. */
export interface OptionType<Value> extends SettingType<Value> {
  /** Checks the value that a program passes. */
  readonly rule: check.FieldRule;
}

const REPLICAS_MAX = 1024;
const CORES_MAX = 64;

function path(placeholder: string): OptionType<string> {
  return {
    placeholder,
    isPath: true,
    parse(text) {
      if (text.includes("\0")) throw badValue(text, "is not a path", "Name a file or directory.");
      return text.replace(/^~(?=$|[/\\])/, homedir);
    },
    rule: check.rule("a path", (value) => typeof value === "string" && value !== ""),
  };
}

function matching(placeholder: string, pattern: RegExp, problem: string, hint: string): SettingType<string> {
  return {
    placeholder,
    parse(text) {
      if (pattern.test(text.trim())) return text.trim();
      throw badValue(text, problem, hint);
    },
  };
}

export function listOf<Item>(
  placeholder: string,
  item: Pick<SettingType<Item>, "parse">,
): SettingType<readonly Item[]> {
  return { placeholder, isList: true, parse: (text) => text.split(",").map((one) => item.parse(one)) };
}

export function oneOf<const Choice extends string>(
  placeholder: string,
  choices: readonly Choice[],
): OptionType<Choice> {
  return { placeholder, parse: (text) => parseChoice(text, choices), rule: check.oneOf(...choices) };
}

export function integer(min: number, max: number): OptionType<number> {
  return {
    placeholder: "n",
    parse: (text) => parseInteger(text, min, max),
    rule: check.integer(min, max),
  };
}

export const FILE: OptionType<string> = path("file");
export const DIRECTORY: OptionType<string> = path("dir");

export const SWITCH: OptionType<boolean> = {
  placeholder: "true|false",
  parse: parseBoolean,
  rule: check.flag,
};

export const NAME: SettingType<string> = { placeholder: "name", parse: (text) => text.trim() };

export const NAMES: OptionType<readonly string[]> = {
  ...listOf("names", NAME),
  rule: check.listOf(check.text),
};

export const BROKER_NAME: SettingType<string> = {
  placeholder: "name",
  parse(text) {
    checkName("broker", text.trim());
    return text.trim();
  },
};

export const ZONE: SettingType<string> = matching(
  "name",
  /^[\w./-]{1,127}$/,
  "is not a zone's name",
  'Use 1 to 127 letters, digits, ".", "_", "/" or "-".',
);

export const HOST_NAME: SettingType<string> = matching(
  "name",
  /^[\w.-]{1,253}$/,
  "is not a host name",
  "Write it with no scheme or port, such as gantry.example.com.",
);

function isOrigin(text: unknown): boolean {
  return typeof text === "string" && /^https?:\/\/[^\s/\\?#@*]+\/?$/i.test(text) && URL.canParse(text);
}

export const ORIGINS: OptionType<readonly string[]> = {
  ...listOf("origins", {
    parse(text) {
      if (isOrigin(text.trim())) return text.trim();
      throw badValue(text, "is not an origin", "Write it with no path or *, such as https://shop.example.com.");
    },
  }),
  rule: check.listOf(check.rule('an origin with no path or *, such as "https://shop.example.com"', isOrigin)),
};

export const LISTEN_ADDRESS: OptionType<string> = {
  placeholder: "host:port",
  parse: checkedAddress,
  rule: check.rule("HOST:PORT", (value) => typeof value === "string" && !!parseAddress(value)),
};

export const HTTP_ADDRESS: OptionType<string> = {
  ...LISTEN_ADDRESS,
  parse(text) {
    if (/^(off|false|no|none)$/i.test(text.trim())) return "off";
    return /^auto$/i.test(text.trim()) ? "auto" : checkedAddress(text);
  },
};

export const PEER_ADDRESS: SettingType<string> = {
  placeholder: "host:port",
  parse(text) {
    if (parseAddress(text.trim()).port > 0) return text.trim();
    throw badValue(text, "cannot be dialled", "Give a port above 0.");
  },
};

export const ADVERTISED_ADDRESS: OptionType<string> = {
  placeholder: "host:port",
  parse(text) {
    const address = PEER_ADDRESS.parse(text);
    if (!isWildcard(parseAddress(address).host)) return address;
    throw badValue(text, "cannot be dialled from another machine", "Give this machine's own name or IP address.");
  },
  rule: check.rule("HOST:PORT, with a host that others can dial and a port above 0", (value) => {
    const address = typeof value === "string" && parseAddress(value);
    return address && address.port > 0 && !isWildcard(address.host);
  }),
};

/** Takes a URL too, as etcd's own tools print them. */
export const ETCD_ENDPOINT: SettingType<string> = {
  placeholder: "host:port",
  parse(text) {
    if (text.includes("@")) throw badValue("…@…", "holds a password", "Use --etcd-user and --etcd-password-file.");
    const [, scheme = "", address = ""] = /^(https?:\/\/)?(.*?)\/?$/is.exec(text.trim())!;
    return scheme.toLowerCase() + checkedAddress(address);
  },
};

export const ETCD_PREFIX: SettingType<string> = {
  placeholder: "path",
  parse(text) {
    const prefix = text.trim().replace(/\/+$/, "");
    if (/^[!-~]{1,200}$/.test(prefix)) return prefix;
    throw badValue(text, "is not a key prefix", "Use 1 to 200 ASCII characters and no space, such as /gantry/staging.");
  },
};

export const REPLICA_COUNT: SettingType<number> = {
  placeholder: "n|all",
  parse(text) {
    if (/^all$/i.test(text.trim())) return Infinity;
    if (/\d/.test(text)) return parseInteger(text, 1, REPLICAS_MAX);
    throw badValue(text, "is not a number of replicas", "Write a number such as 3, or all for one on every broker.");
  },
};

export const CORE_COUNT: SettingType<number> = {
  placeholder: "n|all",
  parse(text) {
    if (/^all$/i.test(text.trim())) return Math.min(availableParallelism(), CORES_MAX);
    if (/\d/.test(text)) return parseInteger(text, 1, CORES_MAX);
    throw badValue(text, "is not a number of cores", "Write a number such as 4, or all for every core of the machine.");
  },
};

function isSegmentSize(bytes: unknown): boolean {
  return typeof bytes === "number" && bytes % 2 ** 13 === 0 && bytes >= 2 ** 16 && bytes <= 2 ** 30;
}

export const SEGMENT_SIZE: OptionType<number> = {
  placeholder: "size",
  parse(text) {
    const bytes = parseSize(text);
    if (isSegmentSize(bytes)) return bytes;
    throw badValue(text, "cannot be a segment's size", "Use a multiple of 8KiB from 64KiB to 1GiB, such as 16MiB.");
  },
  rule: check.rule("a multiple of 8 KiB, from 64 KiB to 1 GiB", isSegmentSize),
};
