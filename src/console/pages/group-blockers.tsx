import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { type Blocker, type Group, type GroupStatus, Order } from "../../../gen/gantry/v1/group_pb.js";
import { call } from "../data/api.js";
import { count, wait } from "../data/format.js";
import { messageLink } from "../data/route.js";
import { ActionButton } from "../parts/action.js";
import { Badge, Card } from "../parts/layout.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";
import { counted } from "../../common/util/count-text.js";

export function Blockers({ group, status }: { group: Group; status: GroupStatus }): VNode {
  const { topic, name } = group;
  const byQueue = group.order === Order.QUEUE;
  const request = { topic, group: name };
  const retry = async (selection: object): Promise<string> =>
    `Retried ${counted((await call(Admin.method.retryMessages, { ...request, selection })).retried, "message")}.`;
  const skip = async (selection: object): Promise<string> =>
    `Skipped ${counted((await call(Admin.method.skipMessages, { ...request, selection })).skipped, "message")}.`;
  const buttons = ({ queue, offset, member }: Blocker): VNode => (
    <>
      <ActionButton label="Retry" title="Retry this message now?" run={() => retry({ queue, offset, member })}>
        <p>
          {name} gets offset {count(offset)} of queue {queue} again.
        </p>
      </ActionButton>
      <ActionButton label="Skip" look="danger" title="Skip this message?" run={() => skip({ queue, offset, member })}>
        <p>
          {name} never processes offset {count(offset)} of queue {queue}, and goes on with the messages behind it.
        </p>
      </ActionButton>
    </>
  );
  const retryAll = (
    <ActionButton label="Retry all" title="Retry every failed message now?" run={() => retry({ all: true })}>
      <p>Every backoff ends, and dead letters that block others are delivered again.</p>
    </ActionButton>
  );
  return (
    <Card title={byQueue ? "Blocked queues" : "Blocked keys"} actions={retryAll}>
      <Table
        rows={status.blockers.toSorted((a, b) => Number(b.dead) - Number(a.dead))}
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
          {
            title: "State",
            cell: ({ dead, damaged, retryAtMs }) =>
              dead || damaged ? (
                <Badge tone="bad">{damaged ? "Damaged" : "Dead letter"}</Badge>
              ) : (
                <Badge tone="warn">Retry {wait(retryAtMs)}</Badge>
              ),
          },
          { title: "Last error", look: "wrap", cell: ({ error }) => <UserText text={error} /> },
          { title: "Attempts", count: (blocker) => blocker.attempts },
          { title: "Behind it", count: (blocker) => blocker.waiting },
          { title: "Actions", look: "buttons", cell: buttons },
        ]}
      />
      {status.blockerCount > status.blockers.length && <footer>There are {count(status.blockerCount)} in all.</footer>}
    </Card>
  );
}
