import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { type Blocker, type Group, Order } from "../../../gen/gantry/v1/group_pb.js";
import { call } from "../data/api.js";
import { count, wait } from "../data/format.js";
import { messageLink, type UrlQuery } from "../data/route.js";
import { usePages } from "../data/use-pages.js";
import { ActionButton } from "../parts/action.js";
import { Badge, Card, NoMatch, When } from "../parts/layout.js";
import { emptyPage, Pager } from "../parts/pager.js";
import { SearchBox } from "../parts/search-box.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";
import { GantryError } from "../../common/model/errors.js";
import { explainLeftAlone } from "../../common/model/reports/outcomes.js";
import { counted } from "../../common/util/count-text.js";
import { may } from "../data/rights.js";

/** An action that did nothing is a refusal, so its reason stays on the screen. */
function outcomeOf(verb: string, done: bigint, running: bigint): string {
  const text = `${verb} ${counted(done, "message")}.${explainLeftAlone(done, running)}`;
  if (done === 0n) throw new GantryError("INVALID_ARGUMENT", text);
  return text;
}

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
  const retry = async (selection: object): Promise<string> => {
    const { retried, running } = await call(Admin.method.retryMessages, { ...request, selection });
    return outcomeOf("Retried", retried, running);
  };
  const skip = async (selection: object): Promise<string> => {
    const { skipped, running } = await call(Admin.method.skipMessages, { ...request, selection });
    return outcomeOf("Skipped", skipped, running);
  };
  const buttons = ({ queue, offset, member }: Blocker): VNode => (
    <>
      <ActionButton
        allowed={may("admin", { topic, group: name })}
        label="Retry"
        title="Retry this message now?"
        run={() => retry({ queue, offset, member })}
      >
        <p>
          {name} gets offset {count(offset)} of queue {queue} again.
        </p>
      </ActionButton>
      <ActionButton
        allowed={may("admin", { topic, group: name })}
        label="Skip"
        look="danger"
        title="Skip this message?"
        run={() => skip({ queue, offset, member })}
      >
        <p>
          {name} never processes offset {count(offset)} of queue {queue}, and goes on with the messages behind it.
        </p>
      </ActionButton>
    </>
  );
  const retryAll = (
    <ActionButton
      allowed={may("admin", { topic, group: name })}
      label="Retry all"
      title="Retry every failed message now?"
      run={() => retry({ all: true })}
    >
      <p>
        Every backoff ends, and dead letters that block others are delivered again. It covers the whole group, with its{" "}
        {counted(total, byQueue ? "blocked queue" : "blocked key")}, whatever the search shows.
      </p>
    </ActionButton>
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
      {retryAll}
    </>
  );
  return (
    <Card title={byQueue ? "Blocked queues" : "Blocked keys"} actions={actions}>
      <When loaded={pages.loaded}>{(responses) => table(responses.flatMap((page) => page.blockers))}</When>
      <Pager pages={pages}>{(pages.next ?? pages.previous ?? query.q) && `${count(total)} in all`}</Pager>
    </Card>
  );
}
