import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import type { TopicSummary } from "../../../gen/gantry/v1/diagnosis_pb.js";
import { counted } from "../../common/util/count-text.js";
import { call } from "../data/api.js";
import { commandLine } from "../data/commands.js";
import { duration, rate, size, UNKNOWN } from "../data/format.js";
import { link, type UrlQuery } from "../data/route.js";
import { usePages } from "../data/use-pages.js";
import { noneVisible } from "../parts/by-right.js";
import { Badge, Card, Empty, NoMatch, PageFrame, When } from "../parts/layout.js";
import { emptyPage, Pager } from "../parts/pager.js";
import { SearchBox } from "../parts/search-box.js";
import { SendForm } from "../parts/send-form.js";
import { Table } from "../parts/table.js";
import { CreateTopic } from "./topic-settings.js";

function TopicTable({ topics, empty }: { topics: readonly TopicSummary[]; empty: VNode }): VNode {
  return (
    <Table
      rows={topics}
      keyOf={({ topic }) => topic!.name}
      columns={[
        {
          title: "Topic",
          cell: ({ topic, figures }) => (
            <>
              <a class="name" href={link(["topics", topic!.name])}>
                {topic!.name}
              </a>{" "}
              {!figures && <Badge tone="bad">No answer</Badge>}
            </>
          ),
        },
        { title: "Sent", look: "number", cell: ({ figures }) => rate(figures?.sentPerSecond) },
        { title: "Messages", count: ({ figures }) => figures?.messages },
        { title: "Size", look: "number", cell: ({ figures }) => (figures ? size(figures.bytes) : UNKNOWN) },
        { title: "Timers", count: ({ figures }) => figures?.delayed },
        { title: "Groups", count: ({ groups }) => groups },
        { title: "Queues", count: ({ topic }) => topic!.queues },
        {
          title: "Retention",
          look: "number",
          cell: ({ topic }) => (topic!.retentionMs ? duration(topic!.retentionMs) : "For ever"),
        },
      ]}
      empty={empty}
    />
  );
}

export function TopicsPage({ query: { q: search } }: { query: UrlQuery }): VNode {
  const pages = usePages(
    (page) => call(Admin.method.listTopicSummaries, { search, ...page }),
    (page) => page.topics.length,
    [search],
  );
  const none = (
    <Empty title="No topics yet" command={commandLine("topic", "create", "orders")}>
      Create one with the button above, or from a terminal.
    </Empty>
  );
  return (
    <PageFrame
      title="Topics"
      actions={
        <>
          <SearchBox instant label="Filter topics" text={search} />
          <CreateTopic />
          <SendForm />
        </>
      }
    >
      <When loaded={pages.loaded}>
        {(responses) => (
          <Card>
            <TopicTable
              topics={responses.flatMap((page) => page.topics)}
              empty={emptyPage(pages, search ? <NoMatch /> : noneVisible("topics", none))}
            />
            <Pager pages={pages}>{(pages.next ?? pages.previous) && counted(responses[0]!.total, "topic")}</Pager>
          </Card>
        )}
      </When>
    </PageFrame>
  );
}
