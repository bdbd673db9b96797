import type { VNode } from "preact";
import type { FoundMessage } from "../../../gen/gantry/v1/admin_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { call } from "../data/api.js";
import { count, timestamp, wait } from "../data/format.js";
import { find } from "../data/messages.js";
import { link, messageLink, type UrlQuery } from "../data/route.js";
import type { ClusterSummary } from "../data/cluster-summary.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton } from "../parts/action.js";
import { BodyPreview } from "../parts/body-view.js";
import { Card, Empty, PageFrame, Tabs, When } from "../parts/layout.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";

const LISTED_MAX = 200;

function None(): VNode {
  return (
    <Empty title="No timers are pending" command="gantry send orders hello --delay 30m">
      A message that is sent with a delay waits here until it is due.
    </Empty>
  );
}

function Pending({ topic }: { topic: string }): VNode {
  const loaded = useQuery(() => find(topic, { case: "delayed", value: true }, LISTED_MAX), [topic]);
  const button = ({ message }: FoundMessage): VNode => {
    const { id } = message!;
    const cancel = async (): Promise<string> => {
      const { cancelled } = await call(Producer.method.cancelDelayed, { topic, id });
      return cancelled ? `Cancelled ${id}.` : `Too late: ${id} has been enqueued.`;
    };
    return (
      <ActionButton label="Cancel timer" look="danger" title="Cancel this timer?" verb="Drop the message" run={cancel}>
        <p>
          Message <code>{id}</code> is never delivered. This cannot be undone.
        </p>
      </ActionButton>
    );
  };
  return (
    <When loaded={loaded}>
      {({ items, more }) => (
        <Card>
          <Table
            rows={items.toSorted((a, b) => Number(a.dueAtMs - b.dueAtMs))}
            keyOf={({ message }) => message!.id}
            columns={[
              {
                title: "Due",
                cell: ({ message, dueAtMs }) => <a href={messageLink(topic, message!.id)}>{wait(dueAtMs)}</a>,
              },
              { title: "At", cell: ({ dueAtMs }) => timestamp(dueAtMs).slice(0, -4) },
              { title: "Order key", cell: ({ message }) => <UserText text={message!.orderKey} /> },
              { title: "Body", look: "fill", cell: ({ message }) => <BodyPreview body={message!.body} /> },
              { title: "Actions", look: "buttons", cell: button },
            ]}
            empty={more ? undefined : <None />}
          />
          {more && (
            <footer>
              There are more, and on other shards some may be due sooner. gantry find {topic} --delayed lists them all.
            </footer>
          )}
        </Card>
      )}
    </When>
  );
}

export function TimersPage({ summary, query }: { summary: ClusterSummary; query: UrlQuery }): VNode {
  const topics = summary.topics.filter(({ settings, status }) => status?.delayed || settings.name === query.topic);
  const topic = query.topic ?? topics[0]?.settings.name;
  const tabs = Object.fromEntries(
    topics.map(({ settings: { name }, status }) => [name, `${name} (${count(status?.delayed ?? 0)})`]),
  );
  return (
    <PageFrame title="Timers" note="Delayed messages that are not due yet">
      {topic && <Tabs tabs={tabs} current={topic} hrefOf={(topic) => link(["timers"], { topic })} />}
      {topic ? (
        <Pending topic={topic} />
      ) : (
        <Card>
          <None />
        </Card>
      )}
    </PageFrame>
  );
}
