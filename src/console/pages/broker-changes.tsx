/** The buttons that change the cluster. */
import type { VNode } from "preact";
import { useRef } from "preact/hooks";
import {
  type Broker,
  type ClusterSettings,
  type DescribeClusterResponse,
  type ForceLeaderResponse,
  NameServer,
} from "../../../gen/gantry/v1/name_server_pb.js";
import { describeLoss, FEWER_REPLICAS, replicasLeft } from "../../common/model/reports/cluster-changes.js";
import { call } from "../data/api.js";
import { may } from "../data/rights.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton, notDone } from "../parts/action.js";
import { When } from "../parts/layout.js";
import { QuantitiesCard } from "../parts/quantities-card.js";

export function BrokerButtons({
  broker: { name, drain },
  cluster,
}: {
  broker: Broker;
  cluster: DescribeClusterResponse;
}): VNode {
  const allowed = may("admin");
  const run = async (): Promise<string> => {
    await call(NameServer.method.drainBroker, { broker: name, undo: !!drain });
    return drain ? `Broker ${name} takes leaders and replicas again.` : `Broker ${name} is draining.`;
  };
  const remove = async (): Promise<string> => {
    await call(NameServer.method.removeBroker, { broker: name });
    return `Removed broker ${name}.`;
  };
  const left = drain ? undefined : replicasLeft(cluster, name);
  const verb = drain ? "Undrain" : "Drain";
  return (
    <>
      {drain?.copies === 0 && (
        <ActionButton allowed={allowed} label="Remove" look="danger" title={`Remove broker ${name}?`} run={remove}>
          <p>It holds nothing any more, and is taken out of the cluster. You can then stop its process.</p>
        </ActionButton>
      )}
      <ActionButton
        allowed={allowed}
        label={verb}
        title={`${verb} broker ${name}?`}
        typed={left === 1 ? name : undefined}
        run={run}
      >
        <p>
          {drain
            ? "It takes leaders and replicas again."
            : `Its leaders and replicas move off it${left ? FEWER_REPLICAS[left] : ""}. Once it is drained, it can be removed.`}
        </p>
      </ActionButton>
    </>
  );
}

type Shown = { current: ForceLeaderResponse | undefined };

function LossPreview({ shard, shown }: { shard: number; shown: Shown }): VNode {
  const preview = useQuery(() => call(NameServer.method.forceLeader, { shard }), [shard]);
  shown.current = preview.error ? undefined : preview.value;
  const lines = (loss: ForceLeaderResponse): string[] =>
    describeLoss({
      ...loss,
      shard,
      newestKeptAt: loss.newestKeptAtMs ? new Date(Number(loss.newestKeptAtMs)) : undefined,
    });
  return <When loaded={preview}>{(loss) => lines(loss).map((line) => <p key={line}>{line}</p>)}</When>;
}

export function ForceLeader({ shard }: { shard: number }): VNode {
  const shown: Shown = useRef(undefined);
  const run = async (): Promise<string> => {
    if (!shown.current) throw notDone("Nothing was changed, since there is no preview of the loss.");
    const { broker, epoch } = shown.current;
    await call(NameServer.method.forceLeader, { shard, broker, acceptLossAtEpoch: epoch });
    return `Broker ${broker} was made the leader of shard ${shard}.`;
  };
  return (
    <ActionButton
      allowed={may("admin")}
      label="Force a leader"
      look="danger"
      title={`Give up the lost replicas of shard ${shard}?`}
      typed={`shard ${shard}`}
      run={run}
    >
      <LossPreview shard={shard} shown={shown} />
    </ActionButton>
  );
}

const MOVES = {
  copyBytesPerSecond: {
    label: "Copy rate",
    unit: "size",
    zeroWord: "unlimited",
    help: "what a broker may send to new replicas each second",
  },
  replaceAfterMs: {
    label: "Replace after",
    unit: "duration",
    zeroWord: "never",
    help: "when a dead broker's replicas are replaced",
  },
  rebalanceAfterMs: {
    label: "Rebalance after",
    unit: "duration",
    zeroWord: "never",
    help: "when a returned broker gets its share",
  },
} as const;

export function MoveSettings({ settings }: { settings: ClusterSettings }): VNode {
  return (
    <QuantitiesCard
      title="How replicas and leaders move"
      fields={MOVES}
      values={settings}
      save={(changes) => call(NameServer.method.configureCluster, { settings: changes })}
    />
  );
}
