// The flags that give a message its fields, for `send`, `request` and `reply`.
import type { Command } from "commander";
import type { OutgoingMessage } from "../../../client/index.js";
import { LIMITS } from "../../../common/model/limits.js";
import { badValue } from "../../../common/model/quantities.js";
import { UsageError } from "../../errors.js";
import { argument, inRange, nonEmpty } from "../../options.js";

export interface MessageFlags {
  tag?: string;
  orderKey?: string;
  lookupKey?: string[];
  property?: [string, string][];
  queue?: number;
  delay?: number;
  deliverAt?: Date;
  priority?: number;
  ttl?: number;
  idempotencyKey?: string;
}

function addProperty(text: string, earlier: [string, string][] = []): [string, string][] {
  return argument((): [string, string][] => {
    const [, name, value = ""] = /^([^=]+)=(.*)$/s.exec(text) ?? [];
    if (!name) throw badValue(text, "is not a property", "Write NAME=VALUE, such as region=eu.");
    if (earlier.some(([other]) => other === name)) throw badValue(name, "is given twice", "Keep one of them.");
    return [...earlier, [name, value]];
  })(text);
}

/** The flags that any message takes, a reply included. */
export function addLabelFlags(command: Command): Command {
  return command
    .option("-t, --tag <tag>", "one label that groups can filter on", nonEmpty)
    .option("-H, --property <name=value>", "a header; may be repeated", addProperty);
}

/** The flags of a message that goes to a topic's groups. */
export function addDeliveryFlags(command: Command): Command {
  const addKey = (key: string, keys: string[] = []): string[] => [...keys, nonEmpty(key)];
  const priority = inRange({ unit: "count", max: LIMITS.priority });
  const ttl = inRange({ unit: "duration", min: 1, max: LIMITS.delayMs });
  return command
    .option("-k, --order-key <key>", "messages with the same one are processed in sequence", nonEmpty)
    .option("--lookup-key <key>", "a key to find it by; may be repeated", addKey)
    .option("--priority <0-9>", "groups get higher priorities first; default 0", priority)
    .option("--ttl <duration>", "it expires this long after it is sent, due or committed", ttl);
}

export function fieldsFromFlags(flags: MessageFlags): OutgoingMessage {
  const { tag, orderKey, lookupKey: lookupKeys, queue, delay: delayMs, deliverAt, idempotencyKey } = flags;
  const { priority, ttl: ttlMs } = flags;
  const properties = flags.property && Object.fromEntries(flags.property);
  const fields = { tag, orderKey, lookupKeys, properties, queue, delayMs, deliverAt, idempotencyKey, priority, ttlMs };
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== undefined));
}

/** Node has already replaced an argument's invalid bytes, and they cannot be recovered. */
export function checkBodyArgument(body: string, how: string = ""): string {
  if (!body.includes("\ufffd")) return body;
  throw new UsageError(`The body seems to have bytes that are not UTF-8. Pipe it in${how} to keep them.`);
}
