import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { errorFromProto } from "../../common/model/encoding/error-proto.js";
import { LIMITS } from "../../common/model/limits.js";
import { call } from "../data/api.js";
import { go, messageLink } from "../data/route.js";
import { parseQuantity, type Quantity } from "../data/setting-text.js";
import { ActionButton, field, listIn } from "./action.js";
import { ReplyView } from "./reply.js";
import { may } from "../data/rights.js";
import { checkLimit, MESSAGE_LIMITS } from "../../common/model/messages/message-rules.js";

const REPLY_WAIT_MS = 10_000;
const DELAY: Quantity = { label: "Delay", unit: "duration", max: LIMITS.delayMs };
const TTL: Quantity = { label: "Time to live", unit: "duration", min: 1, max: LIMITS.delayMs };

/** An empty field is 0, which the API takes for "none". */
function durationIn(form: FormData, name: string, quantity: Quantity): bigint {
  const text = field(form, name).trim();
  return text === "" ? 0n : BigInt(parseQuantity(quantity, text));
}

function propertiesIn(text: string): Record<string, string> {
  const properties = new Map<string, string>();
  for (const line of text.split(/\r?\n/).filter((line) => line.trim() !== "")) {
    const [, name, value = ""] = /^\s*([^=\s][^=]*?)\s*=(.*)$/s.exec(line) ?? [];
    if (name === undefined || properties.has(name)) {
      throw new GantryError("INVALID_ARGUMENT", `The property ${quote(line)} cannot be used.`, {
        hint: "Write one NAME=VALUE on each line, and each name once.",
      });
    }
    properties.set(name, value.trim());
  }
  return Object.fromEntries(properties);
}

type Ask = { current: ((topic: string) => void) | undefined };

/** Appears once a send has found that its topic does not exist. */
function CreateChoice({ ask }: { ask: Ask }): VNode | null {
  const [topic, setTopic] = useState("");
  ask.current = setTopic;
  if (!topic) return null;
  return (
    <label class="choice" key={topic}>
      <input type="checkbox" name="create" value={topic} /> Create the topic {topic}
    </label>
  );
}

/** Asks before a missing topic is created. A server may create one on first use, also from a mistyped name. */
async function requireTopic(topic: string, form: FormData, ask: Ask): Promise<void> {
  try {
    await call(NameServer.method.getRoute, { topic });
  } catch (caught) {
    if (GantryError.from(caught).code !== "TOPIC_NOT_FOUND" || !may("admin", { topic })) throw caught;
    if (field(form, "create") === topic) return void (await call(Admin.method.createTopic, { topic: { name: topic } }));
    ask.current?.(topic);
    throw new GantryError("TOPIC_NOT_FOUND", `There is no topic ${quote(topic)}, so nothing was sent.`, {
      hint: "Check the name. To create it, tick the box and send again.",
    });
  }
}

/** Without a topic, it asks for one. */
export function SendForm({ topic: given }: { topic?: string }): VNode {
  const body = useRef<HTMLTextAreaElement>(null);
  const ask: Ask = useRef(undefined);
  const send = async (form: FormData): Promise<string | VNode> => {
    const topic = given ?? field(form, "topic").trim();
    const message = {
      // A form's own data would have its line ends turned into CRLF.
      body: new TextEncoder().encode(body.current!.value),
      tag: field(form, "tag").trim(),
      orderKey: field(form, "orderKey").trim(),
      lookupKeys: listIn(field(form, "lookupKeys")),
      properties: propertiesIn(field(form, "properties")),
      delayMs: durationIn(form, "delay", DELAY),
      priority: Number(field(form, "priority")),
      ttlMs: durationIn(form, "ttl", TTL),
    };
    checkLimit(MESSAGE_LIMITS.body, message.body.length);
    await requireTopic(topic, form, ask);
    if (field(form, "request")) {
      const { id, reply } = await call(Producer.method.request, { topic, message, timeoutMs: BigInt(REPLY_WAIT_MS) });
      return <ReplyView id={id} body={reply!.body} />;
    }
    const { id, error } = (await call(Producer.method.send, { topic, messages: [message] })).results[0]!;
    if (error) throw errorFromProto(error);
    if (may("consume", { topic })) go(messageLink(topic, id));
    return `Stored as ${id}.`;
  };
  return (
    <ActionButton
      allowed={may("send", given ? { topic: given } : { anyTopic: true })}
      label="Send a message"
      verb="Send"
      look="primary"
      title={given ? `Send to ${given}` : "Send a message"}
      run={send}
    >
      {!given && (
        <label>
          Topic
          <input name="topic" required placeholder="orders" />
        </label>
      )}
      <label>
        Body
        <textarea ref={body} class="mono" rows={7} spellcheck={false} placeholder={'{"orderId": "order-17"}'} />
      </label>
      <div class="pair">
        <label>
          Tag
          <input name="tag" />
        </label>
        <label>
          Order key
          <input name="orderKey" />
        </label>
        <label>
          Lookup keys
          <input name="lookupKeys" placeholder="With commas between" />
        </label>
        <label>
          {DELAY.label}
          <input name="delay" placeholder="Such as 30m" autocomplete="off" />
        </label>
        <label>
          Priority
          <input name="priority" type="number" min={0} max={9} placeholder="0 to 9; 9 goes first" />
        </label>
        <label>
          {TTL.label}
          <input name="ttl" placeholder="Such as 5m" autocomplete="off" />
        </label>
      </div>
      <label>
        Properties
        <textarea name="properties" class="mono" rows={2} placeholder="region=eu" />
      </label>
      <label class="choice">
        <input type="checkbox" name="request" /> Send it as a request, and wait {REPLY_WAIT_MS / 1000} seconds for the
        reply
      </label>
      <CreateChoice ask={ask} />
    </ActionButton>
  );
}
