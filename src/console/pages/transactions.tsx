import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { Outcome, type Transaction } from "../../../gen/gantry/v1/transaction_pb.js";
import { call, list } from "../data/api.js";
import { age } from "../data/format.js";
import { link, messageLink, type UrlQuery } from "../data/route.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton } from "../parts/action.js";
import { Badge, Card, Empty, PageFrame, Tabs, When } from "../parts/layout.js";
import { Table } from "../parts/table.js";

const LISTED_MAX = 500;

function Buttons({ id, topic }: Transaction): VNode {
  const end = async (outcome: Outcome, done: string): Promise<string> => {
    await call(Producer.method.endTransaction, { id, outcome });
    return `${done} ${id}.`;
  };
  return (
    <>
      <ActionButton label="Commit" title="Commit this transaction?" run={() => end(Outcome.COMMIT, "Committed")}>
        <p>
          The groups of {topic} get message <code>{id}</code>. Do this only if the producer's own work was committed. It
          cannot be undone.
        </p>
      </ActionButton>
      <ActionButton
        label="Roll back"
        look="danger"
        title="Roll this transaction back?"
        run={() => end(Outcome.ROLLBACK, "Rolled back")}
      >
        <p>
          Message <code>{id}</code> is dropped for good. Do this only if the producer's own work was not committed.
        </p>
      </ActionButton>
    </>
  );
}

export function TransactionsPage({ query }: { query: UrlQuery }): VNode {
  const parkedOnly = query.show === "parked";
  const loaded = useQuery(
    () =>
      list(
        LISTED_MAX,
        (page) => call(Admin.method.listTransactions, { ...page, parkedOnly }),
        (page) => page.transactions,
      ),
    [parkedOnly],
  );
  const empty = parkedOnly ? (
    <Empty title="Nothing is parked">
      A transaction is parked for you to decide when no producer answers its check-backs.
    </Empty>
  ) : (
    <Empty title="Every transaction is decided">
      A message shows here from when it is prepared until it is committed or rolled back.
    </Empty>
  );
  return (
    <PageFrame
      title="Transactions"
      note="Messages that are prepared, and hidden from every group until they are committed"
    >
      <Tabs
        tabs={{ "": "All undecided", parked: "Parked" }}
        current={parkedOnly ? "parked" : ""}
        hrefOf={(show) => link(["transactions"], { show })}
      />
      <When loaded={loaded}>
        {({ items, more }) => (
          <Card>
            <Table
              rows={items.toSorted((a, b) => Number(a.preparedAtMs - b.preparedAtMs))}
              keyOf={({ id }) => id}
              columns={[
                {
                  title: "Message",
                  cell: ({ topic, id }) => (
                    <a class="mono" href={messageLink(topic, id)}>
                      {id}
                    </a>
                  ),
                },
                { title: "Topic", cell: ({ topic }) => topic },
                { title: "Producer group", cell: ({ group }) => group },
                {
                  title: "State",
                  cell: ({ parked }) => (parked ? <Badge tone="warn">Parked</Badge> : <Badge tone="info">Open</Badge>),
                },
                { title: "Age", look: "number", cell: ({ preparedAtMs }) => age(preparedAtMs) },
                { title: "Check-backs", count: (transaction) => transaction.checks },
                { title: "Actions", look: "buttons", cell: Buttons },
              ]}
              empty={empty}
            />
            {more && <footer>There are more. gantry transaction list shows them all.</footer>}
          </Card>
        )}
      </When>
    </PageFrame>
  );
}
