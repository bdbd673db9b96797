import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import type { TopicStatus } from "../../../gen/gantry/v1/topic_pb.js";
import { call } from "../data/api.js";
import { size, sum } from "../data/format.js";
import { link, type UrlQuery } from "../data/route.js";
import { useQuery } from "../data/use-query.js";
import { GroupTable } from "../parts/group-table.js";
import { IfMayRead } from "../parts/by-right.js";
import { Card, PageFrame, Tabs, When } from "../parts/layout.js";
import { SendForm } from "../parts/send-form.js";
import { Table } from "../parts/table.js";
import { Messages } from "./topic-messages.js";
import { counted } from "../../common/util/count-text.js";
import { CreateGroup } from "./group-settings.js";
import { TopicSettings } from "./topic-settings.js";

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
            {tab === "" && (
              <IfMayRead resource={{ topic }}>
                <Messages topic={topic} queues={status!.queues} query={query} />
              </IfMayRead>
            )}
            {tab === "groups" && (
              <Card title="Groups" actions={<CreateGroup topic={topic} />}>
                <GroupTable topic={topic} />
              </Card>
            )}
            {tab === "queues" && (
              <Card>
                <Queues status={status!} />
              </Card>
            )}
            {tab === "settings" && <TopicSettings settings={settings!} />}
          </>
        )}
      </When>
    </PageFrame>
  );
}
