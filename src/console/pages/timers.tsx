import type { VNode } from "preact";
import { Admin, type FoundMessage } from "../../../gen/gantry/v1/admin_pb.js";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { counted } from "../../common/util/count-text.js";
import { call } from "../data/api.js";
import { commandLine } from "../data/commands.js";
import { timestamp, wait } from "../data/format.js";
import { link, messageLink, type UrlQuery } from "../data/route.js";
import { usePages } from "../data/use-pages.js";
import { ActionButton, field, notDone } from "../parts/action.js";
import { BodyPreview } from "../parts/body-view.js";
import { IfMayRead, noneVisible } from "../parts/by-right.js";
import { Card, Empty, NoMatch, PageFrame, When } from "../parts/layout.js";
import { emptyPage, Pager } from "../parts/pager.js";
import { SearchBox } from "../parts/search-box.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";
import { may } from "../data/rights.js";
import { PREVIEW_BYTES } from "../data/body.js";

function None({ topic = "orders" }: { topic?: string }): VNode {
  return (
    <Empty title="No timers are pending" command={commandLine("send", topic, "hello", "--delay", "30m")}>
      A message that is sent with a delay waits here until it is due.
    </Empty>
  );
}

function Pending({ topic, search }: { topic: string; search?: string }): VNode {
  const pages = usePages(
    (page) =>
      call(Admin.method.findMessages, {
        topic,
        by: { case: "delayed", value: true },
        search,
        bodyBytesMax: PREVIEW_BYTES,
        ...page,
      }),
    (page) => page.messages.length,
    [topic, search],
  );
  const button = ({ message }: FoundMessage): VNode => {
    const { id } = message!;
    const cancel = async (): Promise<string> => {
      const { cancelled } = await call(Producer.method.cancelDelayed, { topic, id });
      if (!cancelled) throw notDone(`Too late: ${id} has been enqueued.`);
      return `Cancelled ${id}.`;
    };
    return (
      <ActionButton
        allowed={may("send", { topic })}
        label="Cancel timer"
        look="danger"
        title="Cancel this timer?"
        verb="Drop the message"
        run={cancel}
      >
        <p>
          Message <code>{id}</code> is never delivered. This cannot be undone.
        </p>
      </ActionButton>
    );
  };
  return (
    <When loaded={pages.loaded}>
      {(responses) => (
        <Card>
          <Table
            rows={responses.flatMap((page) => page.messages).toSorted((a, b) => Number(a.dueAtMs - b.dueAtMs))}
            keyOf={({ message }) => message!.id}
            columns={[
              {
                title: "Due",
                cell: ({ message, dueAtMs }) => <a href={messageLink(topic, message!.id)}>{wait(dueAtMs)}</a>,
              },
              { title: "At", cell: ({ dueAtMs }) => timestamp(dueAtMs, "seconds") },
              { title: "Order key", cell: ({ message }) => <UserText text={message!.orderKey} /> },
              { title: "Lookup keys", cell: ({ message }) => <UserText text={message!.lookupKeys.join(", ")} /> },
              { title: "Body", look: "fill", cell: ({ message }) => <BodyPreview body={message!.body} /> },
              { title: "Actions", look: "buttons", cell: button },
            ]}
            empty={emptyPage(pages, search ? <NoMatch /> : <None topic={topic} />)}
          />
          <Pager pages={pages}>{pages.next && "Later pages may have timers that are due sooner."}</Pager>
        </Card>
      )}
    </When>
  );
}

function CancelByKey({ topic }: { topic: string }): VNode {
  const cancel = async (form: FormData): Promise<string> => {
    const { count } = await call(Producer.method.cancelDelayed, { topic, lookupKey: field(form, "lookupKey").trim() });
    if (count === 0n)
      throw notDone("No pending timer has that lookup key.", "Give the whole key, in the same letter case.");
    return `Cancelled ${counted(count, "timer")}.`;
  };
  return (
    <ActionButton
      allowed={may("send", { topic })}
      label="Cancel by key"
      look="danger"
      title="Cancel the timers with a lookup key?"
      verb="Drop the messages"
      run={cancel}
    >
      <label>
        Lookup key
        <input name="lookupKey" required pattern=".*\S.*" placeholder="order-17" />
      </label>
      <p>Every pending timer of {topic} with this key is dropped, and never delivered. This cannot be undone.</p>
    </ActionButton>
  );
}

/** A topic whose shard is down is listed too, since it may have timers. */
function TopicsWithTimers({ search }: { search?: string }): VNode {
  const pages = usePages(
    (page) => call(Admin.method.listTopicSummaries, { delayedOnly: true, search, ...page }),
    (page) => page.topics.length,
    [search],
  );
  return (
    <When loaded={pages.loaded}>
      {(responses) => (
        <Card>
          <Table
            rows={responses.flatMap((page) => page.topics)}
            keyOf={({ topic }) => topic!.name}
            columns={[
              {
                title: "Topic",
                cell: ({ topic }) => (
                  <a class="name" href={link(["timers"], { topic: topic!.name })}>
                    {topic!.name}
                  </a>
                ),
              },
              { title: "Pending", count: ({ figures }) => figures?.delayed },
            ]}
            empty={emptyPage(pages, search ? <NoMatch /> : noneVisible("timers", <None />))}
          />
          <Pager pages={pages} />
        </Card>
      )}
    </When>
  );
}

export function TimersPage({ query: { topic, q } }: { query: UrlQuery }): VNode {
  return (
    <PageFrame
      title={topic ? `Timers of ${topic}` : "Timers"}
      above={topic && <a href={link(["timers"])}>Timers</a>}
      note="Delayed messages that are not due yet"
      actions={
        <>
          <SearchBox key={topic} instant={!topic} label={topic ? "Find by key or body" : "Filter topics"} text={q} />
          {topic && <CancelByKey topic={topic} />}
        </>
      }
    >
      {topic ? (
        <IfMayRead resource={{ topic }}>
          <Pending topic={topic} search={q} />
        </IfMayRead>
      ) : (
        <TopicsWithTimers search={q} />
      )}
    </PageFrame>
  );
}
