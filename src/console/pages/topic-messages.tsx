import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { Admin, MessageState } from "../../../gen/gantry/v1/admin_pb.js";
import type { ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import type { QueueStatus } from "../../../gen/gantry/v1/topic_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { call } from "../data/api.js";
import { commandLine } from "../data/commands.js";
import { clockTime, sum, timestamp, zone } from "../data/format.js";
import {
  type MessagePage,
  newerEnds,
  type Offsets,
  offsetsAt,
  offsetsIn,
  offsetsText,
  PAGE_MESSAGES,
  readPage,
  search,
  tail,
} from "../data/messages.js";
import { go, here, type UrlQuery } from "../data/route.js";
import { usePages } from "../data/use-pages.js";
import { type Loaded, POLL_MS, refresh, sleep, useQuery } from "../data/use-query.js";
import { BodyPreview } from "../parts/body-view.js";
import { Badge, Card, Empty, Problem, When } from "../parts/layout.js";
import { MessageDetail, Standings } from "../parts/message-detail.js";
import { emptyPage, Pager } from "../parts/pager.js";
import { SearchBox } from "../parts/search-box.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";
import { counted } from "../../common/util/count-text.js";
import { ActionButton, field } from "../parts/action.js";
import { parseTime, TimeField } from "../parts/time-field.js";

interface Props {
  topic: string;
  query: UrlQuery;
}

/** A browser has only six connections to a server, so a hidden tab closes its stream. */
function useVisible(): boolean {
  const [visible, setVisible] = useState(!document.hidden);
  useEffect(() => {
    const changed = (): void => setVisible(!document.hidden);
    document.addEventListener("visibilitychange", changed);
    return () => document.removeEventListener("visibilitychange", changed);
  }, []);
  return visible;
}

function usePage(topic: string, live: boolean, before: string | undefined, reloads: number): Loaded<MessagePage> {
  const [loaded, setLoaded] = useState<Loaded<MessagePage>>({});
  const follows = useVisible() && live;
  useEffect(() => {
    const ended = new AbortController();
    const { signal } = ended;
    // A read that was abandoned may still finish, and must not replace the page of a later one.
    const show = (value: MessagePage): void => void (signal.aborted || setLoaded({ value }));
    const read = async (): Promise<void> => {
      for (let skipping = false; !signal.aborted; await sleep(POLL_MS, signal)) {
        try {
          if (!follows) return show(await readPage(topic, offsetsIn(before), signal));
          await tail(topic, signal, (page) => show({ ...page, skipping }));
          skipping = true;
        } catch (caught) {
          if (!signal.aborted) setLoaded(({ value }) => ({ value, error: GantryError.from(caught) }));
        }
      }
    };
    void read();
    return () => ended.abort();
  }, [topic, follows, before, reloads]);
  return loaded;
}

function MessageTable({
  messages,
  selected,
  empty,
}: {
  messages: readonly ReceivedMessage[];
  selected?: string;
  empty: VNode;
}): VNode {
  return (
    <Table
      rows={messages}
      keyOf={({ id }) => id}
      selected={selected}
      columns={[
        {
          title: `Stored (${zone()})`,
          cell: ({ id, storedAtMs }) => (
            <a class="row-link" href={here({ message: id })}>
              {clockTime(storedAtMs)}
            </a>
          ),
        },
        {
          title: "Tag",
          cell: ({ tag }) =>
            tag && (
              <Badge>
                <UserText text={tag} />
              </Badge>
            ),
        },
        { title: "Order key", cell: ({ orderKey }) => <UserText text={orderKey} /> },
        { title: "Body", look: "fill", cell: ({ body }) => <BodyPreview body={body} /> },
      ]}
      empty={empty}
    />
  );
}

function Selected({ topic, id, closeHref }: { topic: string; id: string; closeHref?: string }): VNode {
  const request = { topic, by: { case: "id", value: id } } as const;
  const loaded = useQuery(() => call(Admin.method.findMessages, { ...request, bodyBytesMax: 0 }), [topic, id]);
  return (
    <div class="side">
      <When loaded={loaded}>
        {({ messages: [found] }) =>
          found ? (
            <MessageDetail
              topic={topic}
              message={found.message!}
              loadBody={async () => (await call(Admin.method.findMessages, request)).messages[0]?.message!.body}
              enqueued={found.state === MessageState.ENQUEUED}
              closeHref={closeHref}
            >
              <Standings topic={topic} found={found} />
            </MessageDetail>
          ) : (
            <Card>
              <Empty title="This message is gone">It has expired, or was purged, cancelled or rolled back.</Empty>
            </Card>
          )
        }
      </When>
    </div>
  );
}

function Results({ topic, query }: Props): VNode {
  const pages = usePages(
    (page) => search(topic, query.q!, page),
    (page) => page.messages.length,
    [topic, query.q],
  );
  const found = pages.loaded.value?.flatMap((page) => page.messages) ?? [];
  const messages = [...new Map(found.map(({ message }) => [message!.id, message!])).values()];
  const only = messages.length === 1 ? messages[0]!.id : undefined;
  const selected = query.message ?? only;
  const empty = (
    <Empty title="No message matches">
      Give a whole id, order key or lookup key, in the same letter case, or QUEUE/OFFSET. Old messages expire.
    </Empty>
  );
  return (
    <div class="split">
      <div>
        <When loaded={pages.loaded}>
          {(responses) => (
            <Card>
              {responses.some((page) => page.damaged) && (
                <p class="problem">Damage on disk may hide messages with this key. See gantry verify.</p>
              )}
              <MessageTable messages={messages} selected={selected} empty={emptyPage(pages, empty)} />
              <Pager pages={pages}>
                {(pages.next ?? pages.previous) ? "Oldest first" : `${counted(messages.length, "message")} found`} ·{" "}
                <a href={here({ q: undefined, message: undefined })}>Clear search</a>
              </Pager>
            </Card>
          )}
        </When>
      </div>
      {selected && <Selected topic={topic} id={selected} closeHref={only ? undefined : here({ message: undefined })} />}
    </div>
  );
}

/** The topic's queues, as the page's header counts them. */
interface Queues {
  queues: readonly QueueStatus[];
}

/** Whether a page contradicts the header: it shows messages that are gone, or has room for some that it lacks. */
function isOutdated(page: MessagePage, queues: readonly QueueStatus[]): boolean {
  if (page.messages.length < PAGE_MESSAGES) return true;
  return page.messages.some(({ queue, offset }) => {
    const status = queues[queue];
    return !status || offset < status.earliestOffset || offset >= status.nextOffset;
  });
}

/** Where the rows on the screen end. */
type Shown = { current: Offsets | undefined };

/** Shows the page that ends at these offsets, or without them the newest. */
function goBefore(ends: Offsets | undefined): void {
  go(here({ before: ends && offsetsText(ends), live: undefined, q: undefined }));
}

function GoToTime({ topic }: { topic: string }): VNode {
  const run = async (form: FormData): Promise<string> => {
    const timeMs = parseTime(field(form, "time"));
    goBefore(await offsetsAt(topic, timeMs + 1000n));
    return `Showing the messages up to ${timestamp(timeMs, "seconds")}.`;
  };
  return (
    <ActionButton allowed label="Go to time" verb="Go" title="Go to a time" run={run}>
      <TimeField />
      <p class="muted">The list starts with the last message that was stored by the end of that second.</p>
    </ActionButton>
  );
}

function Newest({
  topic,
  query,
  queues,
  reloads,
  reload,
  shown,
}: Props & Queues & { reloads: number; reload: () => void; shown: Shown }): VNode {
  const live = query.live === "1";
  const before = live ? undefined : query.before;
  const [failure, setFailure] = useState<GantryError>();
  useEffect(() => setFailure(undefined), [before]);
  const [changes, setChanges] = useState(0);
  const loaded = usePage(topic, live, before, reloads + changes);
  shown.current = loaded.value?.until;
  const [earliest, next] = [sum(queues, (queue) => queue.earliestOffset), sum(queues, (queue) => queue.nextOffset)];
  // A full page stays as it is while new messages come, so that it can be read. A live tail sees those by itself.
  const seen = useRef({ earliest, next });
  useEffect(() => {
    const hasChanged = earliest !== seen.current.earliest || (!live && next !== seen.current.next);
    if (!hasChanged || !loaded.value) return;
    seen.current = { earliest, next };
    if (!isOutdated(loaded.value, queues)) return;
    if (earliest === next && before) location.replace(here({ before: undefined }));
    setChanges(changes + 1);
  }, [earliest, next, !loaded.value]);
  const until = live ? undefined : loaded.value?.until;
  const newer = until ? next - sum(Object.values(until), (offset) => offset) : 0;
  const showNewer = (): void =>
    void newerEnds(topic, until!).then(goBefore, (caught: unknown) => setFailure(GantryError.from(caught)));
  const empty =
    before && newer > 0 ? (
      <Empty title="No messages before this place">Go on with Newer.</Empty>
    ) : live ? (
      <Empty title="Waiting for messages">They appear here as they are stored.</Empty>
    ) : (
      <Empty title="No messages" command={commandLine("send", topic, "hello")}>
        Send one with the button above, or from a terminal.
      </Empty>
    );
  return (
    <div class="split">
      <div>
        {failure && <Problem error={failure} />}
        <When loaded={loaded}>
          {({ messages, older, skipping }) => (
            <Card>
              {newer > 0 && (before || messages.length === PAGE_MESSAGES) && (
                <header>
                  <span class="muted">
                    {counted(newer, "newer message")}
                    {!before && " since this list was read"}
                  </span>
                  <button onClick={reload}>Show the newest</button>
                </header>
              )}
              <MessageTable messages={messages} selected={query.message} empty={empty} />
              <footer>
                <span class="grow">
                  {skipping
                    ? "Messages come faster than a page can show, so some are left out."
                    : "Newest first. Reading here acknowledges nothing."}
                </span>
                {before && newer > 0 && <button onClick={showNewer}>Newer</button>}
                {older && <button onClick={() => goBefore(older)}>Older</button>}
              </footer>
            </Card>
          )}
        </When>
      </div>
      {query.message && <Selected topic={topic} id={query.message} closeHref={here({ message: undefined })} />}
    </div>
  );
}

export function Messages({ topic, query, queues }: Props & Queues): VNode {
  const live = query.live === "1";
  const [reloads, setReloads] = useState(0);
  const shown: Shown = useRef(undefined);
  const toggleTail = (): void =>
    live ? goBefore(shown.current) : go(here({ live: "1", q: undefined, before: undefined }));
  const reload = (): void => {
    goBefore(undefined);
    setReloads(reloads + 1);
    refresh();
  };
  return (
    <>
      <div class="toolbar">
        <SearchBox label="Find by id, order key, lookup key or queue/offset" text={query.q} />
        {!live && !query.q && <button onClick={reload}>Refresh</button>}
        <GoToTime topic={topic} />
        <button aria-pressed={live} onClick={toggleTail}>
          <span class={live ? "dot good" : "dot"} /> Live tail
        </button>
      </div>
      {query.q ? (
        <Results topic={topic} query={query} />
      ) : (
        <Newest topic={topic} query={query} queues={queues} reloads={reloads} reload={reload} shown={shown} />
      )}
    </>
  );
}
