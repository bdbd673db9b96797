import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import type { Topic, TopicStatus } from "../../../gen/gantry/v1/topic_pb.js";
import { TOPIC_SETTINGS } from "../../common/model/settings.js";
import { call } from "../data/api.js";
import { size, sum } from "../data/format.js";
import { go, link, type UrlQuery } from "../data/route.js";
import { commandLine } from "../data/commands.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton } from "../parts/action.js";
import { GroupTable } from "../parts/group-table.js";
import { Card, Facts, PageFrame, Tabs, When } from "../parts/layout.js";
import { SendForm } from "../parts/send-form.js";
import { settingFacts } from "../parts/setting-facts.js";
import { Table } from "../parts/table.js";
import { Messages } from "./topic-messages.js";
import { counted } from "../../common/util/count-text.js";

function Queues({ status }: { status: TopicStatus }): VNode {
  return (
    <Table
      rows={status.queues}
      keyOf={({ queue }) => queue}
      columns={[
        { title: "Queue", cell: ({ queue }) => queue },
        { title: "Shard", cell: ({ shard }) => shard },
        { title: "Earliest offset", count: (queue) => queue.earliestOffset },
        { title: "Next offset", count: (queue) => queue.nextOffset },
        { title: "Messages", count: (queue) => queue.messages },
        { title: "Size", look: "number", cell: ({ bytes }) => size(bytes) },
      ]}
    />
  );
}

function Settings({ settings }: { settings: Topic }): VNode {
  const topic = settings.name;
  const purge = async (): Promise<string> =>
    `Purged ${counted((await call(Admin.method.purgeTopic, { topic })).purged, "message")}.`;
  const remove = async (): Promise<string> => {
    await call(Admin.method.deleteTopic, { topic });
    go(link(["topics"]));
    return `Deleted the topic ${topic}.`;
  };
  const actions = (
    <>
      <ActionButton label="Purge" look="danger" title={`Purge ${topic}?`} typed={topic} run={purge}>
        <p>Every enqueued message is removed for good, even if a group has yet to process it.</p>
      </ActionButton>
      <ActionButton label="Delete topic" look="danger" title={`Delete ${topic}?`} typed={topic} run={remove}>
        <p>The topic is removed for good, with its messages, groups, timers and dead letters.</p>
      </ActionButton>
    </>
  );
  return (
    <Card title="Settings" actions={actions}>
      <div class="padded">
        <Facts of={settingFacts(TOPIC_SETTINGS, settings)} />
        <p class="muted">
          Change them with <code>{commandLine("topic", "update", topic)}</code>
        </p>
      </div>
    </Card>
  );
}

const TABS = { "": "Messages", groups: "Groups", queues: "Queues", settings: "Settings" };

export function TopicPage({ topic, query }: { topic: string; query: UrlQuery }): VNode {
  const loaded = useQuery(() => call(Admin.method.describeTopic, { topic }), [topic]);
  const tab = query.tab && Object.hasOwn(TABS, query.tab) ? query.tab : "";
  const queues = loaded.value?.status!.queues;
  const note =
    queues &&
    `${counted(
      sum(queues, (queue) => queue.messages),
      "message",
    )} · ${size(sum(queues, (queue) => queue.bytes))} · ${counted(queues.length, "queue")}`;
  return (
    <PageFrame
      title={topic}
      above={<a href={link(["topics"])}>Topics</a>}
      note={note}
      actions={queues && <SendForm topic={topic} />}
    >
      <When loaded={loaded}>
        {({ topic: settings, status }) => (
          <>
            <Tabs tabs={TABS} current={tab} hrefOf={(tab) => link(["topics", topic], { tab })} />
            {tab === "" && <Messages topic={topic} queues={status!.queues} query={query} />}
            {tab === "groups" && (
              <Card>
                <GroupTable topic={topic} />
              </Card>
            )}
            {tab === "queues" && (
              <Card>
                <Queues status={status!} />
              </Card>
            )}
            {tab === "settings" && <Settings settings={settings!} />}
          </>
        )}
      </When>
    </PageFrame>
  );
}
