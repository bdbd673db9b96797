import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { type Blocker, type Group, Order } from "../../../gen/gantry/v1/group_pb.js";
import { call } from "../data/api.js";
import { count, wait } from "../data/format.js";
import { messageLink, type UrlQuery } from "../data/route.js";
import { usePages } from "../data/use-pages.js";
import { Badge, Card, NoMatch, When } from "../parts/layout.js";
import { emptyPage, Pager } from "../parts/pager.js";
import { RetryAll, RetryOrSkip } from "../parts/retry-buttons.js";
import { SearchBox } from "../parts/search-box.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";

function State({ dead, damaged, running, deferred, retryAtMs }: Blocker): VNode {
  if (dead || damaged) return <Badge tone="bad">{damaged ? "Damaged" : "Dead letter"}</Badge>;
  if (deferred && !running) return <Badge tone="info">Deferred, back {wait(retryAtMs)}</Badge>;
  return <Badge tone="warn">{running ? "Being tried" : `Retry ${wait(retryAtMs)}`}</Badge>;
}

export function Blockers({ group, total, query }: { group: Group; total: bigint; query: UrlQuery }): VNode {
  const { topic, name } = group;
  const byQueue = group.order === Order.QUEUE;
  const request = { topic, group: name };
  const pages = usePages(
    (page) => call(Admin.method.listBlockers, { ...request, search: query.q, ...page }),
    (page) => page.blockers.length,
    [topic, name, query.q],
  );
  const buttons = ({ queue, offset, member }: Blocker): VNode => (
    <RetryOrSkip {...request} place={{ queue, offset, member }} />
  );
  const table = (blockers: readonly Blocker[]): VNode => (
    <Table
      rows={blockers}
      keyOf={({ queue, offset, member }) => `${queue}/${offset}/${member}`}
      columns={[
        {
          title: byQueue ? "Queue" : "Order key",
          cell: ({ orderKey, queue, offset, member }) => (
            <>
              <a class="name" href={messageLink(topic, `${queue}/${offset}`)}>
                <UserText text={byQueue ? `${queue}` : orderKey} />
              </a>{" "}
              <UserText text={member} />
            </>
          ),
        },
        { title: "State", cell: State },
        { title: "Last error", look: "wrap", cell: ({ error }) => <UserText text={error} /> },
        { title: "Attempts", count: (blocker) => blocker.attempts },
        { title: "Behind it", count: (blocker) => blocker.waiting },
        { title: "Actions", look: "buttons", cell: buttons },
      ]}
      empty={emptyPage(pages, <NoMatch />)}
    />
  );
  const actions = (
    <>
      <SearchBox instant label="Find by key or error" text={query.q} />
      <RetryAll {...request} />
    </>
  );
  return (
    <Card title={byQueue ? "Blocked queues" : "Blocked keys"} actions={actions}>
      <When loaded={pages.loaded}>{(responses) => table(responses.flatMap((page) => page.blockers))}</When>
      <Pager pages={pages}>{(pages.next ?? pages.previous ?? query.q) && `${count(total)} in all`}</Pager>
    </Card>
  );
}
