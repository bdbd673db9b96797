/** The buttons that retry or skip a group's failed and deferred messages. */
import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { explainLeftAlone } from "../../common/model/reports/outcomes.js";
import { counted } from "../../common/util/count-text.js";
import { call } from "../data/api.js";
import { count } from "../data/format.js";
import { may } from "../data/rights.js";
import { ActionButton, notDone } from "./action.js";

interface GroupName {
  topic: string;
  group: string;
}

interface Place {
  queue: number;
  offset: bigint;
  /** A broadcast member's name, or empty. */
  member: string;
}

function outcomeOf(verb: string, done: bigint, running: bigint): string {
  const text = `${verb} ${counted(done, "message")}.${explainLeftAlone(done, running)}`;
  if (done === 0n) throw notDone(text);
  return text;
}

async function retry(name: GroupName, selection: Place | { all: true }): Promise<string> {
  const { retried, running } = await call(Admin.method.retryMessages, { ...name, selection });
  return outcomeOf("Retried", retried, running);
}

async function skip(name: GroupName, selection: Place): Promise<string> {
  const { skipped, running } = await call(Admin.method.skipMessages, { ...name, selection });
  return outcomeOf("Skipped", skipped, running);
}

export function RetryOrSkip({ place, ...name }: GroupName & { place: Place }): VNode {
  const allowed = may("admin", name);
  const where = `offset ${count(place.offset)} of queue ${place.queue}`;
  return (
    <>
      <ActionButton allowed={allowed} label="Retry" title="Retry this message now?" run={() => retry(name, place)}>
        <p>
          {name.group} gets {where} again.
        </p>
      </ActionButton>
      <ActionButton
        allowed={allowed}
        label="Skip"
        look="danger"
        title="Skip this message?"
        run={() => skip(name, place)}
      >
        <p>
          {name.group} never processes {where}, and goes on with the messages behind it.
        </p>
      </ActionButton>
    </>
  );
}

export function RetryAll({ topic, group }: GroupName): VNode {
  return (
    <ActionButton
      allowed={may("admin", { topic, group })}
      label="Retry all"
      title="Retry every failed message now?"
      run={() => retry({ topic, group }, { all: true })}
    >
      <p>
        Every message that waits for a retry or is deferred is delivered now, and so is every dead letter that blocks
        others. This covers all of {group}, whatever the page shows.
      </p>
    </ActionButton>
  );
}
