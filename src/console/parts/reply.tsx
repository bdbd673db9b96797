import type { VNode } from "preact";
import { useRef } from "preact/hooks";
import { Consumer } from "../../../gen/gantry/v1/consumer_pb.js";
import { call } from "../data/api.js";
import { may } from "../data/rights.js";
import { ActionButton, notDone } from "./action.js";
import { BodyView } from "./body-view.js";

export function ReplyView({ id, body }: { id: string; body: Uint8Array }): VNode {
  return (
    <>
      <p>
        The reply to <code>{id}</code>
      </p>
      <BodyView id={`${id}-reply`} body={body} />
    </>
  );
}

export function ReplyButton({ topic, id }: { topic: string; id: string }): VNode {
  const body = useRef<HTMLTextAreaElement>(null);
  const reply = async (): Promise<string> => {
    const message = { body: new TextEncoder().encode(body.current!.value) };
    const { duplicate } = await call(Consumer.method.reply, { topic, id, message });
    if (duplicate) throw notDone(`Stored nothing: ${id} has a reply already.`);
    return `Replied to ${id}.`;
  };
  return (
    <ActionButton
      allowed={may("consume", { topic })}
      label="Reply"
      title="Reply to this request"
      verb="Send"
      run={reply}
    >
      <label>
        Body
        <textarea ref={body} class="mono" rows={7} spellcheck={false} />
      </label>
    </ActionButton>
  );
}
