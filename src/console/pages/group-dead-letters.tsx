import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import type { DeadLetter } from "../../../gen/gantry/v1/group_pb.js";
import { call } from "../data/api.js";
import { clockTime, count, zone } from "../data/format.js";
import { here, type UrlQuery } from "../data/route.js";
import { type Choice, type Counts, useDeadLetterCounts } from "../data/dead-letter-counts.js";
import { usePages } from "../data/use-pages.js";
import { ActionButton, notDone } from "../parts/action.js";
import { Badge, Card, Empty, NoMatch, type Parent, When } from "../parts/layout.js";
import { MessageDetail } from "../parts/message-detail.js";
import { emptyPage, Pager } from "../parts/pager.js";
import { SearchBox } from "../parts/search-box.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";
import { counted } from "../../common/util/count-text.js";
import { may } from "../data/rights.js";

async function redrive(choice: Choice): Promise<string> {
  let [redriven, left, pageToken] = [0n, 0n, ""];
  do {
    const page = await call(Admin.method.redriveDeadLetters, { ...choice, pageToken });
    [redriven, left, pageToken] = [redriven + page.redriven, left + page.left, page.nextPageToken];
  } while (pageToken !== "");
  const done = `Redrove ${counted(redriven, "dead letter")}.`;
  if (left === 0n) return done;
  throw notDone(
    `${done} ${count(left)} stayed, because a queue holds as many retries as it may.`,
    "Redrive again once members have worked those off.",
  );
}

async function purge(choice: Choice): Promise<string> {
  let [purged, pageToken] = [0n, ""];
  do {
    const page = await call(Admin.method.purgeDeadLetters, { ...choice, pageToken });
    [purged, pageToken] = [purged + page.purged, page.nextPageToken];
  } while (pageToken !== "");
  return `Purged ${counted(purged, "dead letter")}.`;
}

function Buttons({ choice, suffix, what, children }: Parent & { choice: Choice; suffix: string; what: string }): VNode {
  return (
    <>
      <ActionButton
        allowed={may("admin", choice)}
        label={`Redrive${suffix}`}
        title={`Redrive ${what}?`}
        run={() => redrive(choice)}
      >
        {children}
        <p>Only {choice.group} gets a redriven message again, with the same id and a fresh count of attempts.</p>
      </ActionButton>
      <ActionButton
        allowed={may("admin", choice)}
        label={`Purge${suffix}`}
        look="danger"
        title={`Purge ${what}?`}
        run={() => purge(choice)}
      >
        {children}
        <p>
          {choice.group} never processes a purged message, and goes on with those that it blocked. This cannot be
          undone.
        </p>
      </ActionButton>
    </>
  );
}

function keyOf({ message, member }: DeadLetter): string {
  return member ? `${message!.id}/${member}` : message!.id;
}

/** Names what the buttons above the list act on. */
function SelectionWords({ choice: { selection }, counts }: { choice: Choice; counts: Counts }): VNode {
  const { errorContains, error, orderKey } = selection;
  const part = (before: string, text: string | undefined, after: string = ""): VNode | false =>
    text !== undefined && (
      <>
        {" "}
        {before}{" "}
        <code>
          <UserText text={text} />
        </code>
        {after}
      </>
    );
  return (
    <p>
      That is {counted(counts.count, "dead letter")}
      {part("of order key", orderKey)}
      {part("whose last error is", error)}
      {part("with", errorContains, " in the last error")}.
    </p>
  );
}

function Errors({ counts: { count: total, errors }, query }: { counts: Counts; query: UrlQuery }): VNode {
  const others = errors.reduce((left, error) => left - error.count, total);
  const clear = query.error !== undefined && <a href={here({ error: undefined })}>Show all errors</a>;
  return (
    <Card title={`${counted(total, "dead letter")} by last error`} actions={clear}>
      <div class="scrolls">
        <Table
          rows={errors}
          keyOf={({ error }) => error}
          columns={[
            { title: "Count", count: (row) => row.count },
            {
              title: "Error",
              look: "fill",
              cell: ({ error }) =>
                error ? (
                  <a href={here({ error, message: undefined })}>
                    <UserText text={error} />
                  </a>
                ) : (
                  "None was given"
                ),
            },
          ]}
        />
      </div>
      {others > 0 && <footer>And {count(others)} with rarer errors.</footer>}
    </Card>
  );
}

/** `dead` is how many the group has. */
export function DeadLetters({
  topic,
  group,
  dead,
  query,
}: {
  topic: string;
  group: string;
  dead: bigint;
  query: UrlQuery;
}): VNode {
  const narrowed = { errorContains: query.q, error: query.error, orderKey: query.key };
  const isNarrowed = Object.values(narrowed).some(Boolean);
  const choice = { topic, group, selection: isNarrowed ? narrowed : { all: true } };
  const pages = usePages(
    (page) => call(Admin.method.listDeadLetters, { ...choice, ...page, bodyBytesMax: 0 }),
    (page) => page.deadLetters.length,
    [choice],
  );
  const counts = useDeadLetterCounts(choice, dead);
  // The buttons act on what is listed, so they are hidden until the list matches the text in the boxes.
  const [typed, setTyped] = useState(query.q ?? "");
  const [typedKey, setTypedKey] = useState(query.key ?? "");
  const isCurrent = typed === (query.q ?? "") && typedKey === (query.key ?? "") && !counts.error;
  const letters = pages.loaded.value?.flatMap((page) => page.deadLetters) ?? [];
  const selected = letters.find((letter) => keyOf(letter) === query.message);
  const buttons = ({ message, member }: DeadLetter): VNode => (
    <Buttons choice={{ topic, group, selection: { id: message!.id, member } }} suffix="" what="this dead letter" />
  );
  const none = <Empty title="No dead letters">A message lands here when it has used up its attempts.</Empty>;
  return (
    <>
      <div class="toolbar">
        <SearchBox label="Find by text in the last error" text={query.q} instant onText={setTyped} />
        <SearchBox label="Whole order key" name="key" text={query.key} instant onText={setTypedKey} />
        {isCurrent && counts.value && counts.value.count > 0 && (
          <Buttons
            choice={choice}
            suffix={isNarrowed ? " matching" : " all"}
            what={isNarrowed ? "every dead letter that matches" : "every dead letter"}
          >
            <SelectionWords choice={choice} counts={counts.value} />
          </Buttons>
        )}
      </div>
      <When loaded={counts}>
        {(found) => (found.count > 0 || query.error !== undefined) && <Errors counts={found} query={query} />}
      </When>
      <When loaded={pages.loaded}>
        {(responses) => (
          <div class="split">
            <Card>
              {responses.some((page) => page.damaged) && (
                <p class="problem">Damage on disk hides some dead letters. See gantry verify.</p>
              )}
              <Table
                rows={letters}
                keyOf={keyOf}
                selected={query.message}
                columns={[
                  {
                    title: `Died (${zone()})`,
                    cell: (letter) => <a href={here({ message: keyOf(letter) })}>{clockTime(letter.diedAtMs)}</a>,
                  },
                  {
                    title: "Order key",
                    cell: ({ message, member, blocking }) => (
                      <>
                        <UserText text={message!.orderKey} /> <UserText text={member} />{" "}
                        {blocking && <Badge tone="bad">Blocking</Badge>}
                      </>
                    ),
                  },
                  {
                    title: "Last error",
                    look: selected ? "fill" : "wrap",
                    cell: ({ error }) => <UserText text={error} />,
                  },
                  ...(selected
                    ? []
                    : [
                        { title: "Attempts", count: (letter: DeadLetter) => letter.attempts },
                        { title: "Actions", look: "buttons" as const, cell: buttons },
                      ]),
                ]}
                empty={emptyPage(pages, isNarrowed ? <NoMatch /> : none)}
              />
              <Pager pages={pages} />
            </Card>
            {selected && (
              <div class="side" key={keyOf(selected)}>
                <MessageDetail
                  topic={topic}
                  message={selected.message!}
                  loadBody={async () => {
                    const selection = { id: selected.message!.id, member: selected.member };
                    return (await call(Admin.method.listDeadLetters, { topic, group, selection })).deadLetters[0]
                      ?.message!.body;
                  }}
                  enqueued
                  closeHref={here({ message: undefined })}
                >
                  <p class="problem">
                    {counted(selected.attempts, "failed attempt")}: <UserText text={selected.error} />
                  </p>
                  <div class="actions">{buttons(selected)}</div>
                </MessageDetail>
              </div>
            )}
          </div>
        )}
      </When>
    </>
  );
}
