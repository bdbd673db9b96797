import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { Outcome, type Transaction } from "../../../gen/gantry/v1/transaction_pb.js";
import { call } from "../data/api.js";
import { age } from "../data/format.js";
import { link, messageLink, type UrlQuery } from "../data/route.js";
import { usePages } from "../data/use-pages.js";
import { ActionButton } from "../parts/action.js";
import { BodyPreview } from "../parts/body-view.js";
import { emptyPage, Pager } from "../parts/pager.js";
import { SearchBox } from "../parts/search-box.js";
import { UserText } from "../parts/text.js";
import { noneVisible } from "../parts/by-right.js";
import { Badge, Card, Empty, NoMatch, PageFrame, Tabs, When } from "../parts/layout.js";
import { Table } from "../parts/table.js";
import { may } from "../data/rights.js";

function Topics({ topic, otherTopics, otherMessages }: Transaction): VNode {
  return (
    <>
      <UserText text={[topic, ...otherTopics].join(", ")} />
      {otherMessages > 0 && <p class="muted">{otherMessages + 1} messages</p>}
    </>
  );
}

function Buttons({ id, topic, otherTopics, otherMessages }: Transaction): VNode {
  const topics = [topic, ...otherTopics];
  const allowed = topics.every((one) => may("admin", { topic: one }));
  const others = otherMessages > 0 ? ` and ${otherMessages} more` : "";
  const end = async (outcome: Outcome, done: string): Promise<string> => {
    await call(Producer.method.endTransaction, { id, outcome });
    return `${done} ${id}.`;
  };
  return (
    <>
      <ActionButton
        allowed={allowed}
        label="Commit"
        title="Commit this transaction?"
        run={() => end(Outcome.COMMIT, "Committed")}
      >
        <p>
          The groups of {topics.join(", ")} get message <code>{id}</code>
          {others}. Do this only if the producer's own work was committed. It cannot be undone.
        </p>
      </ActionButton>
      <ActionButton
        allowed={allowed}
        label="Roll back"
        look="danger"
        title="Roll this transaction back?"
        run={() => end(Outcome.ROLLBACK, "Rolled back")}
      >
        <p>
          Message <code>{id}</code>
          {others} {others ? "are" : "is"} dropped for good. Do this only if the producer's own work was not committed.
        </p>
      </ActionButton>
    </>
  );
}

export function TransactionsPage({ query }: { query: UrlQuery }): VNode {
  const parkedOnly = query.show === "parked";
  const request = { parkedOnly, search: query.q, withPreviews: true, allowPartial: true };
  const pages = usePages(
    (page) => call(Admin.method.listTransactions, { ...request, ...page }),
    (page) => page.transactions.length,
    [request],
  );
  const down = [...new Set(pages.loaded.value?.flatMap((page) => page.unavailableShards))];
  const none = parkedOnly ? (
    <Empty title="Nothing is parked">
      A transaction is parked for you to decide when no producer answers its check-backs.
    </Empty>
  ) : (
    <Empty title="Every transaction is decided">
      A message shows here from when it is prepared until it is committed or rolled back.
    </Empty>
  );
  const noneUp = <Empty title="None on the shards that are up">The others may have some.</Empty>;
  return (
    <PageFrame
      title="Transactions"
      note="Messages that are prepared, and hidden from every group until they are committed"
      actions={<SearchBox label="Find by key or body" text={query.q} />}
    >
      <Tabs
        tabs={{ "": "All undecided", parked: "Parked" }}
        current={parkedOnly ? "parked" : ""}
        hrefOf={(show) => link(["transactions"], { show, q: query.q })}
      />
      {down.length > 0 && (
        <p class="problem" role="status">
          {down.length === 1 ? `Shard ${down[0]} is down, so its` : `Shards ${down.join(", ")} are down, so their`}{" "}
          transactions are unknown. See <a href={link(["brokers"])}>Brokers</a>.
        </p>
      )}
      <When loaded={pages.loaded}>
        {(responses) => (
          <Card>
            <Table
              rows={responses
                .flatMap((page) => page.transactions)
                .toSorted((a, b) => Number(a.preparedAtMs - b.preparedAtMs))}
              keyOf={({ id }) => id}
              columns={[
                {
                  title: "Age",
                  cell: ({ topic, id, preparedAtMs }) => (
                    <a href={messageLink(topic, id)} title={id}>
                      {age(preparedAtMs)}
                    </a>
                  ),
                },
                { title: "Topic", cell: Topics },
                {
                  title: "Key",
                  cell: ({ preview }) =>
                    preview && <UserText text={preview.orderKey || preview.lookupKeys.join(", ")} />,
                },
                {
                  title: "Body",
                  look: "fill",
                  cell: ({ preview }) => (preview ? <BodyPreview body={preview.body} /> : "–"),
                },
                { title: "Transaction group", cell: ({ group }) => <UserText text={group} /> },
                {
                  title: "State",
                  cell: ({ parked }) => (parked ? <Badge tone="warn">Parked</Badge> : <Badge tone="info">Open</Badge>),
                },
                { title: "Checks", count: (transaction) => transaction.checks },
                { title: "Actions", look: "buttons", cell: Buttons },
              ]}
              empty={emptyPage(
                pages,
                down.length > 0 ? noneUp : query.q ? <NoMatch /> : noneVisible("transactions", none),
              )}
            />
            <Pager pages={pages} />
          </Card>
        )}
      </When>
    </PageFrame>
  );
}
