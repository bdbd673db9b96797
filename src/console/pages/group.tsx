import type { VNode } from "preact";
import { Admin, type DescribeGroupResponse } from "../../../gen/gantry/v1/admin_pb.js";
import { type Group, type GroupStatus, Mode, Order } from "../../../gen/gantry/v1/group_pb.js";
import { BY_OFFSETS_NOTE } from "../../common/model/reports/offset-members.js";
import { call } from "../data/api.js";
import { age, count, UNKNOWN } from "../data/format.js";
import { commandLine } from "../data/commands.js";
import { groupLink, link, messageLink, type UrlQuery } from "../data/route.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton, notDone } from "../parts/action.js";
import { IfMayRead } from "../parts/by-right.js";
import { Badge, Card, Empty, Facts, PageFrame, Tabs, When } from "../parts/layout.js";
import { Findings } from "../parts/findings.js";
import { RetryAll } from "../parts/retry-buttons.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";
import { Blockers } from "./group-blockers.js";
import { DeadLetters } from "./group-dead-letters.js";
import { Seek } from "./group-seek.js";
import { may } from "../data/rights.js";
import { GroupSettings } from "./group-settings.js";

const ORDERS: Partial<Record<Order, string>> = {
  [Order.KEY]: "each order key in sequence",
  [Order.QUEUE]: "each queue in sequence",
  [Order.NONE]: "in no order",
};

function DeleteMember({ group: { topic, name }, member }: { group: Group; member: string }): VNode {
  const run = async (): Promise<string> => {
    const { deleted } = await call(Admin.method.deleteMember, { topic, group: name, member });
    if (!deleted) throw notDone(`The group has no member ${member} any more.`);
    return `Deleted the member ${member}.`;
  };
  return (
    <ActionButton
      allowed={may("admin", { topic, group: name })}
      label="Delete member"
      look="danger"
      title={`Delete ${member}?`}
      run={run}
    >
      <p>Its progress and retries are removed for good, and no messages are held for it any more.</p>
    </ActionButton>
  );
}

function Backlog({ group, status, query }: { group: Group; status: GroupStatus; query: UrlQuery }): VNode {
  // The card of blocked keys has this button too. Messages that block nothing are not listed there.
  const offersRetry =
    status.blockerCount === 0n && status.queues.some(({ retrying, deferred }) => retrying + deferred > 0);
  return (
    <>
      {status.blockerCount > 0 && <Blockers group={group} total={status.blockerCount} query={query} />}
      <Card title="Backlog by queue" actions={offersRetry && <RetryAll topic={group.topic} group={group.name} />}>
        <Table
          rows={status.queues}
          keyOf={({ queue, member }) => `${queue}/${member}`}
          columns={[
            {
              title: "Queue",
              cell: ({ queue, member, stalled }) => (
                <>
                  {queue} <UserText text={member} /> {stalled && <Badge tone="bad">Stalled</Badge>}
                </>
              ),
            },
            { title: "Ready", count: (queue) => queue.ready },
            { title: "Blocked", count: (queue) => queue.blocked },
            { title: "In flight", count: (queue) => queue.inFlight },
            { title: "Retrying", count: (queue) => queue.retrying },
            { title: "Deferred", count: (queue) => queue.deferred },
            { title: "Dead", count: (queue) => queue.dead },
            { title: "Missed", count: (queue) => queue.missed },
            { title: "Skipped", count: (queue) => queue.skipped },
            { title: "Expired", count: (queue) => queue.expired },
            { title: "Offset", count: (queue) => queue.offset },
            { title: "End", count: (queue) => queue.nextOffset },
            {
              title: "Oldest",
              look: "number",
              cell: ({ queue, offset, oldestStoredAtMs }) =>
                oldestStoredAtMs ? (
                  <a href={messageLink(group.topic, `${queue}/${offset}`)}>{age(oldestStoredAtMs)}</a>
                ) : (
                  "–"
                ),
            },
          ]}
          empty={<Empty title="No member has a backlog">A broadcast group keeps one for each named member.</Empty>}
        />
      </Card>
      {status.emitted + status.outbox > 0n && (
        <Card title="Emitted with acknowledgements">
          <div class="padded">
            <Facts
              of={{
                "Since the leaders took over": count(status.emitted),
                "On their way to other shards": count(status.outbox),
              }}
            />
          </div>
        </Card>
      )}
      <Card title="Members">
        {status.members.some(({ commitsOffsets }) => commitsOffsets) && (
          <p class="padded">{BY_OFFSETS_NOTE.join(" ")}</p>
        )}
        <Table
          rows={status.members}
          keyOf={({ id }) => id}
          columns={[
            { title: "Member", cell: ({ name }) => (name ? <UserText text={name} /> : "–") },
            { title: "Id", cell: ({ id }) => <span class="mono">{id}</span> },
            {
              title: "State",
              cell: ({ connected }) =>
                connected ? <Badge tone="good">Connected</Badge> : <Badge tone="warn">Away</Badge>,
            },
            { title: "For", look: "number", cell: ({ sinceMs }) => age(sinceMs) },
            { title: "In flight", count: (member) => member.inFlight },
            {
              title: "Actions",
              look: "buttons",
              cell: ({ name, connected }) => !connected && <DeleteMember group={group} member={name} />,
            },
          ]}
          empty={
            <Empty title="No consumer is connected" command={commandLine("consume", group.topic)}>
              Start your consumer. This command prints the topic's messages, and acknowledges nothing.
            </Empty>
          }
        />
      </Card>
    </>
  );
}

function Pause({ group: { topic, name, paused } }: { group: Group }): VNode {
  const run = async (): Promise<string> => {
    await call(Admin.method.updateGroup, { group: { topic, name, paused: !paused } });
    return `${paused ? "Resumed" : "Paused"} ${name}.`;
  };
  const verb = paused ? "Resume" : "Pause";
  return (
    <ActionButton allowed={may("admin", { topic, group: name })} label={verb} title={`${verb} ${name}?`} run={run}>
      <p>
        {paused
          ? "Its members get messages again."
          : "Its members finish what they have, and get nothing new until you resume it."}
      </p>
    </ActionButton>
  );
}

const TABS = { "": "Backlog", "dead-letters": "Dead letters", settings: "Settings" };

export function GroupPage({ topic, name, query }: { topic: string; name: string; query: UrlQuery }): VNode {
  const loaded = useQuery(() => call(Admin.method.describeGroup, { topic, group: name }), [topic, name]);
  const tab = query.tab && Object.hasOwn(TABS, query.tab) ? query.tab : "";
  const group = loaded.value?.group;
  const note = group && (
    <>
      {group.mode === Mode.BROADCAST ? "Every member gets all of " : "Members share "}
      <a href={link(["topics", topic])}>{topic}</a>, {ORDERS[group.order]}
      {!!group.rateLimit && ` · at most ${count(group.rateLimit)} a second`}
      {!!group.maxInFlight && ` · at most ${count(group.maxInFlight)} in flight`}
    </>
  );
  const content = ({ group, status, figures, findings }: DescribeGroupResponse): VNode => {
    const total = (key: "ready" | "blocked" | "inFlight" | "retrying" | "deferred" | "expired" | "dead"): string =>
      loaded.error ? UNKNOWN : count(figures![key]);
    const oldest = figures!.oldestStoredAtMs ? age(figures!.oldestStoredAtMs) : "–";
    return (
      <>
        {!loaded.error && (
          <section class="card" aria-label="Diagnosis">
            <Findings of={findings} ofOneGroup />
          </section>
        )}
        <Facts
          look="stats"
          of={{
            Ready: total("ready"),
            Blocked: total("blocked"),
            "In flight": total("inFlight"),
            Retrying: total("retrying"),
            Deferred: total("deferred"),
            Expired: total("expired"),
            "Dead letters": total("dead"),
            Oldest: loaded.error ? UNKNOWN : oldest,
          }}
        />
        <Tabs
          tabs={may("consume", { topic, group: name }) ? TABS : { "": TABS[""], settings: TABS.settings }}
          current={tab}
          hrefOf={(tab) => groupLink(topic, name, tab)}
        />
        {tab === "" && <Backlog group={group!} status={status!} query={query} />}
        {tab === "dead-letters" && (
          <IfMayRead resource={{ topic, group: name }}>
            <DeadLetters topic={topic} group={name} dead={figures!.dead} query={query} />
          </IfMayRead>
        )}
        {tab === "settings" && <GroupSettings group={group!} />}
      </>
    );
  };
  return (
    <PageFrame
      title={name}
      above={<a href={link(["groups"])}>Groups</a>}
      note={note}
      actions={
        group && (
          <>
            <Pause group={group} />
            <Seek topic={topic} group={name} />
          </>
        )
      }
    >
      <When loaded={loaded}>{content}</When>
    </PageFrame>
  );
}
