import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import type { Topic } from "../../../gen/gantry/v1/topic_pb.js";
import { LIMITS } from "../../common/model/limits.js";
import { describeRebalance } from "../../common/model/reports/outcomes.js";
import { topicLosses, type TopicSource } from "../../common/model/reports/update-losses.js";
import { currentValue, protoFields, TOPIC_SETTINGS } from "../../common/model/settings.js";
import { counted } from "../../common/util/count-text.js";
import { call } from "../data/api.js";
import { offsetsAt } from "../data/messages.js";
import { may, mayCreateTopics } from "../data/rights.js";
import { go, link } from "../data/route.js";
import { changedSettings, type Texts } from "../data/setting-text.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton, field, textsOf } from "../parts/action.js";
import { Card, Facts, When } from "../parts/layout.js";
import { settingFacts } from "../parts/setting-facts.js";
import { EditSettings, Field, SettingFields } from "../parts/setting-form.js";

function changesIn(texts: Texts, current: object): Record<string, unknown> {
  const changes = changedSettings(TOPIC_SETTINGS, texts, current);
  return protoFields(TOPIC_SETTINGS, ({ key }) => changes[key]);
}

function sourceOf(name: string): TopicSource {
  return {
    offsetsAt: (timeMs) => offsetsAt(name, BigInt(timeMs)),
    async describe() {
      const { topic, status } = await call(Admin.method.describeTopic, { topic: name });
      const queues = status!.queues.map(({ queue, shard, earliestOffset, messages, bytes }) => ({
        ...{ queue, shard, earliestOffset: Number(earliestOffset) },
        ...{ messages: Number(messages), bytes: Number(bytes) },
      }));
      const values = Object.fromEntries(TOPIC_SETTINGS.map((setting) => [setting.key, currentValue(setting, topic!)]));
      return { ...values, name, status: { queues } };
    },
  };
}

export function CreateTopic(): VNode {
  const create = async (form: FormData): Promise<string> => {
    const name = field(form, "name").trim();
    const { created } = await call(Admin.method.createTopic, { topic: { ...changesIn(textsOf(form), {}), name } });
    go(link(["topics", name]));
    return created ? `Created the topic ${name}.` : `The topic ${name} was there already.`;
  };
  return (
    <ActionButton allowed={mayCreateTopics()} label="Create topic" verb="Create" title="Create a topic" run={create}>
      <Field label="Name">
        <input name="name" required placeholder="orders" autocomplete="off" />
      </Field>
      <SettingFields settings={TOPIC_SETTINGS} />
    </ActionButton>
  );
}

async function rebalance(topic: string, queues: string, dryRun: boolean): Promise<string> {
  const request = { topic, queues: queues === "" ? undefined : Number(queues), dryRun };
  return describeRebalance(topic, await call(Admin.method.rebalanceTopic, request), dryRun).join(" ");
}

function RebalanceFields({ topic, queuesNow }: { topic: string; queuesNow: number }): VNode {
  const [queues, setQueues] = useState("");
  const preview = useQuery(() => rebalance(topic, queues, true), [topic, queues]);
  return (
    <>
      <p>Order keys are spread over all of today's shards and queues, and each keeps its order. It cannot be undone.</p>
      <Field label="Queues">
        <input
          name="queues"
          type="number"
          min={queuesNow}
          max={LIMITS.queuesPerTopic}
          placeholder="Enough to use every shard"
          onInput={({ currentTarget: input }) => input.validity.valid && setQueues(input.value)}
        />
      </Field>
      <When loaded={preview}>{(text) => <strong role="status">{text}</strong>}</When>
    </>
  );
}

function Rebalance({ settings: { name, queues }, allowed }: { settings: Topic; allowed: boolean }): VNode {
  const run = async (form: FormData): Promise<VNode> => <p>{await rebalance(name, field(form, "queues"), false)}</p>;
  return (
    <ActionButton allowed={allowed} label="Rebalance" title={`Rebalance ${name}?`} run={run}>
      <RebalanceFields topic={name} queuesNow={queues!} />
    </ActionButton>
  );
}

export function TopicSettings({ settings }: { settings: Topic }): VNode {
  const topic = settings.name;
  const purge = async (): Promise<string> =>
    `Purged ${counted((await call(Admin.method.purgeTopic, { topic })).purged, "message")}.`;
  const remove = async (): Promise<string> => {
    await call(Admin.method.deleteTopic, { topic });
    go(link(["topics"]));
    return `Deleted the topic ${topic}.`;
  };
  const losses = async (texts: Texts): Promise<string[]> =>
    topicLosses(changedSettings(TOPIC_SETTINGS, texts, settings), sourceOf(topic));
  const save = (texts: Texts): Promise<unknown> =>
    call(Admin.method.updateTopic, { topic: { ...changesIn(texts, settings), name: topic } });
  const allowed = may("admin", { topic });
  const actions = (
    <>
      <EditSettings name={topic} allowed={allowed} losses={losses} save={save}>
        <SettingFields settings={TOPIC_SETTINGS} current={settings} />
      </EditSettings>
      <Rebalance settings={settings} allowed={allowed} />
      <ActionButton allowed={allowed} label="Purge" look="danger" title={`Purge ${topic}?`} typed={topic} run={purge}>
        <p>Every enqueued message is removed for good, even if a group has yet to process it.</p>
      </ActionButton>
      <ActionButton
        allowed={allowed}
        label="Delete topic"
        look="danger"
        title={`Delete ${topic}?`}
        typed={topic}
        run={remove}
      >
        <p>The topic is removed for good, with its messages, groups, timers and dead letters.</p>
      </ActionButton>
    </>
  );
  return (
    <Card title="Settings" actions={actions}>
      <div class="padded">
        <Facts of={settingFacts(TOPIC_SETTINGS, settings)} />
      </div>
    </Card>
  );
}
