import type { VNode } from "preact";
import { duration, rate, size, sum } from "../data/format.js";
import { link, type UrlQuery } from "../data/route.js";
import type { ClusterSummary } from "../data/cluster-summary.js";
import { GroupTable } from "../parts/group-table.js";
import { Badge, Card, Empty, PageFrame } from "../parts/layout.js";
import { SearchBox } from "../parts/search-box.js";
import { SendForm } from "../parts/send-form.js";
import { Table } from "../parts/table.js";

function matches(name: string, { q = "" }: UrlQuery): boolean {
  return name.toLowerCase().includes(q.toLowerCase());
}

function NoMatch(): VNode {
  return <Empty title="No name matches">Shorten the filter, or clear it.</Empty>;
}

export function TopicsPage({ summary, query }: { summary: ClusterSummary; query: UrlQuery }): VNode {
  const none = (
    <Empty title="No topics yet" command="gantry topic create orders">
      Send a message, or create a topic from a terminal.
    </Empty>
  );
  return (
    <PageFrame
      title="Topics"
      actions={
        <>
          <SearchBox instant label="Filter topics" text={query.q} />
          <SendForm />
        </>
      }
    >
      <Card>
        <Table
          rows={summary.topics.filter(({ settings }) => matches(settings.name, query))}
          keyOf={({ settings }) => settings.name}
          columns={[
            {
              title: "Topic",
              cell: ({ settings: { name }, error }) => (
                <>
                  <a class="name" href={link(["topics", name])}>
                    {name}
                  </a>{" "}
                  {error && <Badge tone="bad">No answer</Badge>}
                </>
              ),
            },
            { title: "Sent", look: "number", cell: (row) => rate(row.rate) },
            { title: "Messages", count: ({ status }) => status && sum(status.queues, (queue) => queue.messages) },
            {
              title: "Size",
              look: "number",
              cell: ({ status }) => (status ? size(sum(status.queues, (queue) => queue.bytes)) : "–"),
            },
            { title: "Timers", count: ({ status }) => status?.delayed },
            {
              title: "Groups",
              count: ({ settings }) => summary.groups.filter((group) => group.settings.topic === settings.name).length,
            },
            { title: "Queues", count: ({ settings }) => settings.queues },
            {
              title: "Retention",
              look: "number",
              cell: ({ settings: { retentionMs } }) => (retentionMs ? duration(retentionMs) : "For ever"),
            },
          ]}
          empty={summary.topics.length > 0 ? <NoMatch /> : none}
        />
      </Card>
    </PageFrame>
  );
}

export function GroupsPage({ summary, query }: { summary: ClusterSummary; query: UrlQuery }): VNode {
  const groups = summary.groups.filter(({ settings }) => matches(`${settings.topic} ${settings.name}`, query));
  return (
    <PageFrame title="Groups" actions={<SearchBox instant label="Filter groups" text={query.q} />}>
      <Card>
        {groups.length === 0 && summary.groups.length > 0 ? (
          <NoMatch />
        ) : (
          <GroupTable groups={groups} topic={summary.topics[0]?.settings.name} />
        )}
      </Card>
    </PageFrame>
  );
}
