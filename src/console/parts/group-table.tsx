import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { type GroupSummary, Severity } from "../../../gen/gantry/v1/diagnosis_pb.js";
import { counted } from "../../common/util/count-text.js";
import { call } from "../data/api.js";
import { commandLine } from "../data/commands.js";
import { toneOf } from "../data/diagnosis.js";
import { age, rate } from "../data/format.js";
import { groupLink, link } from "../data/route.js";
import { usePages } from "../data/use-pages.js";
import { noneVisible } from "./by-right.js";
import { Badge, Empty, NoMatch, When } from "./layout.js";
import { emptyPage, Pager } from "./pager.js";
import { Table } from "./table.js";

function State({ findings }: GroupSummary): VNode {
  const shown = findings.filter(({ severity }, index) => index === 0 || severity >= Severity.WARNING);
  return (
    <>
      {shown.map(({ kind, severity, label }) => (
        <span key={kind}>
          <Badge tone={toneOf(severity)}>{label}</Badge>{" "}
        </span>
      ))}
    </>
  );
}

function Rows({ groups, empty }: { groups: readonly GroupSummary[]; empty: VNode }): VNode {
  return (
    <Table
      rows={groups}
      keyOf={({ group }) => `${group!.topic}/${group!.name}`}
      columns={[
        {
          title: "Group",
          cell: ({ group }) => (
            <a class="name" href={groupLink(group!.topic, group!.name)}>
              {group!.name}
            </a>
          ),
        },
        {
          title: "Topic",
          cell: ({ group }) => (
            <a class="quiet" href={link(["topics", group!.topic])}>
              {group!.topic}
            </a>
          ),
        },
        { title: "State", cell: State },
        { title: "Backlog", count: ({ figures }) => figures?.backlog },
        {
          title: "Oldest",
          look: "number",
          cell: ({ figures }) => (figures?.oldestStoredAtMs ? age(figures.oldestStoredAtMs) : "–"),
        },
        { title: "Finished", look: "number", cell: ({ figures }) => rate(figures?.finishedPerSecond) },
        { title: "Dead letters", count: ({ figures }) => figures?.dead },
        { title: "Members", count: ({ figures }) => figures?.members },
      ]}
      empty={empty}
    />
  );
}

/** The groups that need attention come first, and then those with the largest backlog. A `limit` shows only the first. */
export function GroupTable({ topic, search, limit }: { topic?: string; search?: string; limit?: number }): VNode {
  const pages = usePages(
    async ({ pageToken, pageSize }) => {
      const request = {
        topic,
        search,
        pageToken: limit ? "" : pageToken,
        pageSize: limit ?? pageSize,
        worstFirst: true,
      };
      const page = await call(Admin.method.listGroupSummaries, request);
      return limit ? { ...page, nextPageToken: "" } : page;
    },
    (page) => page.groups.length,
    [topic, search],
  );
  const none = (
    <Empty title="No groups yet" command={commandLine("consume", topic ?? "orders", "--group", "billing")}>
      A group appears when its first consumer connects.
    </Empty>
  );
  return (
    <When loaded={pages.loaded}>
      {(responses) => (
        <>
          <Rows
            groups={responses.flatMap((page) => page.groups)}
            empty={emptyPage(pages, search ? <NoMatch /> : noneVisible("groups", none))}
          />
          {!limit && (
            <Pager pages={pages}>{(pages.next ?? pages.previous) && counted(responses[0]!.total, "group")}</Pager>
          )}
        </>
      )}
    </When>
  );
}
