import type { VNode } from "preact";
import {
  type Broker,
  type DescribeClusterResponse,
  NameServer,
  type Shard,
  ShardCondition,
} from "../../../gen/gantry/v1/name_server_pb.js";
import { call } from "../data/api.js";
import { aimed } from "../data/commands.js";
import type { Tone } from "../data/diagnosis.js";
import { size, UNKNOWN } from "../data/format.js";
import { useQuery } from "../data/use-query.js";
import { Findings } from "../parts/findings.js";
import { Badge, Card, Empty, PageFrame, When } from "../parts/layout.js";
import { Table } from "../parts/table.js";
import { BrokerButtons, ForceLeader, MoveSettings } from "./broker-changes.js";

function BrokerState({ live, drain }: Broker): VNode {
  if (drain)
    return (
      <>
        <Badge tone="info">
          {drain.copies === 0 ? "Drained" : `Draining: ${size(drain.bytes)} to go`}
          {!live && ", and down"}
        </Badge>
        {drain.obstacle && <p class="muted">{aimed(drain.obstacle)}</p>}
      </>
    );
  return live ? <Badge tone="good">Up</Badge> : <Badge tone="bad">Down</Badge>;
}

const CONDITIONS: Partial<Record<ShardCondition, readonly [Tone, string]>> = {
  [ShardCondition.OK]: ["good", "Up"],
  [ShardCondition.SINGLE]: ["good", "Up"],
  [ShardCondition.DEGRADED]: ["warn", "Degraded"],
  [ShardCondition.UNAVAILABLE]: ["bad", "Down"],
};

function Condition({ condition }: Shard): VNode {
  const [tone, label] = CONDITIONS[condition] ?? ["plain", UNKNOWN];
  return <Badge tone={tone}>{label}</Badge>;
}

/** `down` is undefined while it is unknown which brokers are. */
function Followers({ shard, down }: { shard: Shard; down: readonly string[] | undefined }): VNode {
  const { leader, replicas, inSync, lagBytes } = shard;
  const followers = replicas.filter((name) => name !== leader);
  if (followers.length === 0) return <span class="muted">None: this is the only replica</span>;
  const stateOf = (name: string): readonly [Tone, string] => {
    if (!down) return ["plain", "unknown"];
    if (down.includes(name)) return ["bad", "down"];
    const lag = Object.hasOwn(lagBytes, name) ? ` · ${size(lagBytes[name]!)} behind` : "";
    return inSync.includes(name) ? ["good", `in sync${lag}`] : ["warn", `out of sync${lag}`];
  };
  const follower = (name: string): VNode => (
    <span key={name} class="item">
      <Badge tone={stateOf(name)[0]}>
        {name} · {stateOf(name)[1]}
      </Badge>
    </span>
  );
  return <>{followers.map(follower)}</>;
}

/** With `stale`, the states are those of an earlier time, and are not shown. */
function Cluster({ cluster, stale }: { cluster: DescribeClusterResponse; stale: boolean }): VNode {
  const { brokers, shards, findings } = cluster;
  const risks = stale ? [] : cluster.risks.filter((risk) => !findings.some(({ text }) => text === risk.text));
  const down = stale ? undefined : brokers.filter(({ live }) => !live).map(({ name }) => name);
  const unknown = (): VNode => <Badge>{UNKNOWN}</Badge>;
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
            { title: "State", cell: stale ? unknown : BrokerState },
            { title: "Address", cell: ({ address }) => <span class="mono">{address}</span> },
            { title: "Zone", cell: ({ zone }) => zone || "–" },
            { title: "Shards led", count: ({ name }) => shards.filter(({ leader }) => leader === name).length },
            {
              title: "Replicas held",
              count: ({ name }) => shards.filter(({ replicas }) => replicas.includes(name)).length,
            },
            {
              title: "Actions",
              look: "buttons",
              cell: (broker) => !stale && <BrokerButtons broker={broker} cluster={cluster} />,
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
              <li key={text}>{aimed(text)}</li>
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
            { title: "State", cell: stale ? unknown : Condition },
            { title: "Leader", cell: ({ leader }) => leader || <Badge tone="bad">None</Badge> },
            {
              title: "Followers and their lag",
              look: "wrap",
              cell: (shard) => <Followers shard={shard} down={down} />,
            },
            {
              title: "In sync",
              look: "number",
              cell: ({ inSync, replicas }) =>
                down ? `${inSync.filter((name) => !down.includes(name)).length} of ${replicas.length}` : UNKNOWN,
            },
            { title: "Epoch", count: (shard) => shard.epoch },
            {
              title: "Actions",
              look: "buttons",
              cell: ({ id, condition }) =>
                !stale && condition === ShardCondition.UNAVAILABLE && <ForceLeader shard={id} />,
            },
          ]}
        />
      </Card>
      {cluster.settings && !stale && <MoveSettings settings={cluster.settings} />}
    </>
  );
}

export function BrokersPage(): VNode {
  const loaded = useQuery(() => call(NameServer.method.describeCluster, {}), []);
  return (
    <PageFrame title="Brokers">
      <When loaded={loaded}>{(cluster) => <Cluster cluster={cluster} stale={cluster.stale || !!loaded.error} />}</When>
    </PageFrame>
  );
}
