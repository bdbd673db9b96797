/** What stands in for the things that the caller's rules hide. */
import type { VNode } from "preact";
import type { Resource } from "../../common/model/access/rights.js";
import { may } from "../data/rights.js";
import { Card, Empty, type Parent } from "./layout.js";

/** Its children show messages, which only a consumer may read. */
export function IfMayRead({ resource, children }: Parent & { resource: Resource }): VNode {
  if (may("consume", resource)) return <>{children}</>;
  return (
    <Card>
      <Empty title="You may not read these messages">
        That takes the right to consume {resource.group ? "in this group" : "this topic"}.
      </Empty>
    </Card>
  );
}

/** A list leaves out what the caller may not inspect, so an empty one does not show that there is nothing. */
export function noneVisible(things: string, noneAtAll: VNode): VNode {
  if (may("inspect")) return noneAtAll;
  return <Empty title={`No ${things} that you may see`}>Your rules do not cover all of them.</Empty>;
}
