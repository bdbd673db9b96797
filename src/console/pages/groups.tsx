import type { VNode } from "preact";
import type { UrlQuery } from "../data/route.js";
import { GroupTable } from "../parts/group-table.js";
import { Card, PageFrame } from "../parts/layout.js";
import { SearchBox } from "../parts/search-box.js";
import { CreateGroup } from "./group-settings.js";

export function GroupsPage({ query }: { query: UrlQuery }): VNode {
  return (
    <PageFrame
      title="Groups"
      actions={
        <>
          <SearchBox instant label="Filter groups" text={query.q} />
          <CreateGroup />
        </>
      }
    >
      <Card>
        <GroupTable search={query.q} />
      </Card>
    </PageFrame>
  );
}
