import type { VNode } from "preact";
import { age, rate, sum } from "../data/format.js";
import { diagnose } from "../data/health.js";
import { groupLink, link } from "../data/route.js";
import { backlogOf, type GroupRow, membersOf, oldestOf } from "../data/cluster-summary.js";
import { Badge, Empty } from "./layout.js";
import { Table } from "./table.js";

function State({ settings, status, error }: GroupRow): VNode | null {
  if (!status) return error ? <Badge tone="bad">No answer</Badge> : null;
  const { tone, label } = diagnose(settings, status)[0]!;
  return <Badge tone={tone}>{label}</Badge>;
}

/** The groups with the largest backlog come first. */
export function GroupTable({
  groups,
  topic = "orders",
  limit,
}: {
  groups: readonly GroupRow[];
  topic?: string;
  limit?: number;
}): VNode {
  return (
    <Table
      rows={groups.toSorted((a, b) => backlogOf(b.status) - backlogOf(a.status)).slice(0, limit)}
      keyOf={({ settings }) => `${settings.topic}/${settings.name}`}
      columns={[
        {
          title: "Group",
          cell: ({ settings: { topic, name } }) => (
            <a class="name" href={groupLink(topic, name)}>
              {name}
            </a>
          ),
        },
        {
          title: "Topic",
          cell: ({ settings: { topic } }) => (
            <a class="quiet" href={link(["topics", topic])}>
              {topic}
            </a>
          ),
        },
        { title: "State", cell: State },
        { title: "Backlog", count: ({ status }) => status && backlogOf(status) },
        {
          title: "Oldest",
          look: "number",
          cell: ({ status }) => (oldestOf(status) < Infinity ? age(oldestOf(status)) : "–"),
        },
        { title: "Finished", look: "number", cell: (row) => rate(row.rate) },
        { title: "Dead letters", count: ({ status }) => status && sum(status.queues, (queue) => queue.dead) },
        {
          title: "Members",
          count: ({ status }) => status && membersOf(status).filter((member) => member.connected).length,
        },
      ]}
      empty={
        <Empty title="No groups yet" command={`gantry consume ${topic} --group billing`}>
          A group appears when its first consumer connects.
        </Empty>
      }
    />
  );
}
