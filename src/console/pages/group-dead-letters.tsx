import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import type { DeadLetter } from "../../../gen/gantry/v1/group_pb.js";
import { call, list } from "../data/api.js";
import { clockTime, count } from "../data/format.js";
import { here, type UrlQuery } from "../data/route.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton } from "../parts/action.js";
import { Badge, Card, Empty, type Parent, When } from "../parts/layout.js";
import { MessageDetail } from "../parts/message-detail.js";
import { SearchBox } from "../parts/search-box.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";
import { counted } from "../../common/util/count-text.js";

const LISTED_MAX = 100;

interface Choice {
  readonly topic: string;
  readonly group: string;
  readonly selection: { all?: boolean; errorContains?: string; id?: string; member?: string };
}

async function redrive(choice: Choice): Promise<string> {
  let [redriven, left, pageToken] = [0n, 0n, ""];
  do {
    const page = await call(Admin.method.redriveDeadLetters, { ...choice, pageToken });
    [redriven, left, pageToken] = [redriven + page.redriven, left + page.left, page.nextPageToken];
  } while (pageToken !== "");
  return `Redrove ${counted(redriven, "dead letter")}.${left ? ` ${count(left)} must wait until members have caught up.` : ""}`;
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
      <ActionButton label={`Redrive${suffix}`} title={`Redrive ${what}?`} run={() => redrive(choice)}>
        {children}
        <p>Only {choice.group} gets a redriven message again, with the same id and a fresh count of attempts.</p>
      </ActionButton>
      <ActionButton label={`Purge${suffix}`} look="danger" title={`Purge ${what}?`} run={() => purge(choice)}>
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

export function DeadLetters({ topic, group, query }: { topic: string; group: string; query: UrlQuery }): VNode {
  const choice = { topic, group, selection: query.q ? { errorContains: query.q } : { all: true } };
  const loaded = useQuery(async () => {
    let damaged = false;
    const listed = await list(
      LISTED_MAX,
      (page) => call(Admin.method.listDeadLetters, { ...choice, ...page }),
      (page) => {
        damaged ||= page.damaged;
        return page.deadLetters;
      },
    );
    return { ...listed, damaged };
  }, [choice]);
  // The buttons act on what is listed, so they are disabled until the list matches the text in the box.
  const [typed, setTyped] = useState(query.q ?? "");
  const isCurrent = typed === (query.q ?? "");
  const letters = loaded.value?.items ?? [];
  const selected = letters.find((letter) => keyOf(letter) === query.message);
  const buttons = ({ message, member }: DeadLetter): VNode => (
    <Buttons choice={{ topic, group, selection: { id: message!.id, member } }} suffix="" what="this dead letter" />
  );
  const empty = query.q ? (
    <Empty title="No error matches">Shorten the text, or clear it.</Empty>
  ) : (
    <Empty title="No dead letters">A message lands here when it has used up its attempts.</Empty>
  );
  return (
    <>
      <div class="toolbar">
        <SearchBox label="Find by text in the last error" text={query.q} instant onText={setTyped} />
        {isCurrent && letters.length > 0 && (
          <Buttons
            choice={choice}
            suffix={query.q ? " matching" : " all"}
            what={query.q ? "every dead letter that matches" : "every dead letter"}
          >
            <p>
              That is {loaded.value!.more && "more than "}
              {counted(letters.length, "dead letter")}
              {query.q && (
                <>
                  {" "}
                  with{" "}
                  <code>
                    <UserText text={query.q} />
                  </code>{" "}
                  in the last error
                </>
              )}
              .
            </p>
          </Buttons>
        )}
      </div>
      <When loaded={loaded}>
        {({ more, damaged }) => (
          <div class="split">
            <Card>
              {damaged && <p class="problem">Damage on disk hides some dead letters. See gantry verify.</p>}
              <Table
                rows={letters}
                keyOf={keyOf}
                selected={query.message}
                columns={[
                  {
                    title: "Died",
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
                empty={empty}
              />
              {more && <footer>The first {letters.length} are shown. The buttons above also act on the rest.</footer>}
            </Card>
            {selected && (
              <div class="side" key={keyOf(selected)}>
                <MessageDetail
                  topic={topic}
                  message={selected.message!}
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
