import type { VNode } from "preact";
import type { Broker, DescribeClusterResponse, Shard } from "../../../gen/gantry/v1/name_server_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { size } from "../data/format.js";
import { clusterFindings, isCurrentProblem } from "../data/health.js";
import type { ClusterSummary } from "../data/cluster-summary.js";
import { Badge, Card, Empty, Findings, PageFrame, Problem } from "../parts/layout.js";
import { Table } from "../parts/table.js";

function BrokerState({ live, drain }: Broker): VNode {
  if (drain)
    return (
      <Badge tone="info">
        {drain.copies === 0 ? "Drained" : `Draining: ${size(drain.bytes)} to go`}
        {!live && ", and down"}
      </Badge>
    );
  return live ? <Badge tone="good">Up</Badge> : <Badge tone="bad">Down</Badge>;
}

function Followers({ leader, replicas, inSync, lagBytes }: Shard): VNode {
  const followers = replicas.filter((name) => name !== leader);
  if (followers.length === 0) return <span class="muted">None: this is the only replica</span>;
  const follower = (name: string): VNode => (
    <span key={name} class="item">
      <Badge tone={inSync.includes(name) ? "good" : "warn"}>
        {name} · {inSync.includes(name) ? "in sync" : "out of sync"}
        {Object.hasOwn(lagBytes, name) && ` · ${size(lagBytes[name]!)} behind`}
      </Badge>
    </span>
  );
  return <>{followers.map(follower)}</>;
}

function Cluster({ cluster }: { cluster: DescribeClusterResponse }): VNode {
  const { brokers, shards } = cluster;
  const risks = cluster.risks.filter((risk) => !isCurrentProblem(risk));
  const findings = clusterFindings(cluster);
  return (
    <>
      {findings.length > 0 && (
        <Card>
          <Findings of={findings} />
        </Card>
      )}
      <Card>
        <Table
          rows={brokers}
          keyOf={({ name }) => name}
          columns={[
            { title: "Broker", cell: ({ name }) => <span class="name">{name}</span> },
            { title: "State", cell: BrokerState },
            { title: "Address", cell: ({ address }) => <span class="mono">{address}</span> },
            { title: "Zone", cell: ({ zone }) => zone || "–" },
            { title: "Shards led", count: ({ name }) => shards.filter(({ leader }) => leader === name).length },
            {
              title: "Replicas held",
              count: ({ name }) => shards.filter(({ replicas }) => replicas.includes(name)).length,
            },
          ]}
          empty={
            <Empty title="No brokers" command="gantry broker --help">
              Start a broker, and give it this name server's address.
            </Empty>
          }
        />
      </Card>
      {risks.length > 0 && (
        <Card title="Risks">
          <ul class="risks">
            {risks.map(({ text }) => (
              <li key={text}>{text}</li>
            ))}
          </ul>
        </Card>
      )}
      <Card title="Shards">
        <Table
          rows={shards}
          keyOf={({ id }) => id}
          columns={[
            {
              title: "Shard",
              cell: ({ id, single }) => (
                <>
                  {id} {single && <Badge>Single</Badge>}
                </>
              ),
            },
            { title: "Leader", cell: ({ leader }) => leader || <Badge tone="bad">None</Badge> },
            { title: "Followers and their lag", look: "wrap", cell: Followers },
            {
              title: "In sync",
              look: "number",
              cell: ({ inSync, replicas }) => `${inSync.length} of ${replicas.length}`,
            },
            { title: "Epoch", count: (shard) => shard.epoch },
          ]}
        />
      </Card>
    </>
  );
}

export function BrokersPage({ summary: { cluster } }: { summary: ClusterSummary }): VNode {
  return (
    <PageFrame title="Brokers">
      {cluster instanceof GantryError ? <Problem error={cluster} /> : <Cluster cluster={cluster} />}
    </PageFrame>
  );
}
