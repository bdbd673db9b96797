/** What a cluster would not survive, in plain words. */
import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import { type Risk, RiskSchema } from "../../../../gen/gantry/v1/name_server_pb.js";
import { Replication, Routing } from "../../../../gen/gantry/v1/topic_pb.js";
import { quote } from "../../../common/model/errors.js";
import { type ClusterView, listed } from "./cluster-view.js";

type RiskText = readonly [kind: string, text: string];

const KINDS = [
  "shard-down",
  "disk-full",
  "damage",
  "one-copy",
  "two-copies",
  "one-zone",
  "one-name-server",
  "single-topic",
  "async-topic",
];

export function plural(noun: string, items: readonly (string | number)[]): string {
  return `${noun}${items.length === 1 ? "" : "s"} ${listed(items)}`;
}

function zoneRisk(replicas: readonly string[], view: ClusterView): RiskText | undefined {
  const zones = replicas.map((name: string): string => view.brokers.get(name)!.zone);
  const outside = (zone: string): number => zones.filter((other: string): boolean => other !== zone).length;
  const zone = zones.find((one: string): boolean => one !== "" && outside(one) < 2);
  if (zone === undefined) return undefined;
  const text =
    outside(zone) === 0
      ? `every replica is in zone ${quote(zone)}. Losing that zone loses the messages.`
      : `only one replica is outside zone ${quote(zone)}. Losing that zone stops sends until another replica is made.`;
  return ["one-zone", `${text} Run brokers in three zones.`];
}

function shardRisk(shard: ShardRecord, view: ClusterView): RiskText | undefined {
  const replicas = view.liveReplicas(shard).sort();
  const down = shard.inSync.filter((name: string): boolean => !view.isLive(name)).sort();
  if (view.isOrphaned(shard)) {
    const remedy = `Bring one back with its data. If they are gone for good: gantry cluster force-leader ${shard.id}`;
    return ["shard-down", `down, as no in-sync replica is left; they were on ${listed(shard.inSync)}. ${remedy}`];
  }
  if (shard.single) return undefined;
  if (replicas.length === 1 && down.length > 0) {
    const remedy = "Bring it back or add a broker. If it is gone for good: gantry cluster remove";
    return ["shard-down", `down because it has no second replica, waiting for ${plural("broker", down)}. ${remedy}`];
  }
  const remedy =
    shard.replicas.length > replicas.length
      ? "Another replica is down or catching up."
      : "Run three brokers, with --replicas 3 or more.";
  if (replicas.length === 1)
    return ["one-copy", `one replica, on broker ${listed(replicas)}. Losing its disk loses the messages. ${remedy}`];
  if (replicas.length === 2)
    return ["two-copies", `two replicas in sync. Losing ${replicas.map(quote).join(" or ")} stops sends. ${remedy}`];
  return zoneRisk(replicas, view);
}

function risk(kind: string, text: string, shards: number[] = []): Risk {
  return create(RiskSchema, { kind, text, shards });
}

/** Shards with the same risk share one line. */
function shardRisks(view: ClusterView): Risk[] {
  const byText = new Map<string, Risk>();
  for (const shard of view.shards) {
    const [kind, text] = shardRisk(shard, view) ?? [];
    if (kind && text) byText.set(text, risk(kind, text, [...(byText.get(text)?.shards ?? []), shard.id]));
  }
  return [...byText.values()].map(({ kind, text, shards }) =>
    risk(kind, `${plural("Shard", shards)}: ${text}`, shards),
  );
}

function diskRisks(view: ClusterView): Risk[] {
  const reports = view.allReports();
  const troubles = [
    ["disk-full", "diskFull", "has a full disk, and takes no more messages. Free some space, or purge a topic."],
    ["damage", "damaged", "has damage on its disk. To list the damage, run: gantry verify"],
  ] as const;
  return [...view.brokers.keys()].flatMap((name: string): Risk[] =>
    troubles.flatMap(([kind, flag, text]): Risk[] => {
      const shards = reports.filter((report) => report.broker === name && report[flag]).map(({ shard }) => shard);
      return shards.length > 0 ? [risk(kind, `Broker ${quote(name)} ${text}`, shards)] : [];
    }),
  );
}

function topicRisks(topics: readonly TopicDefinition[], view: ClusterView): Risk[] {
  const singles = new Map<number, string[]>();
  const asynchronous: string[] = [];
  for (const { settings, queueShards } of topics) {
    if (settings!.routing === Routing.SINGLE) {
      const names = singles.get(queueShards[0]!) ?? [];
      names.push(settings!.name);
      singles.set(queueShards[0]!, names);
    } else if (settings!.replication === Replication.ASYNC) asynchronous.push(settings!.name);
  }
  const risks = view.shards.flatMap(({ id, leader }: ShardRecord): Risk[] => {
    const names = singles.get(id);
    const loss = `one replica, on broker ${quote(leader)}. Losing that broker stops sends, and losing its disk loses the messages.`;
    return names ? [risk("single-topic", `${plural("Topic", names)} (single routing): ${loss}`, [id])] : [];
  });
  const loss = "a leader that dies can take the last acknowledged sends with it.";
  if (asynchronous.length > 0) risks.push(risk("async-topic", `${plural("Topic", asynchronous)} (async): ${loss}`));
  return risks;
}

/** `nameServers` counts the live ones on etcd, and is 0 for one that keeps a file. */
export function clusterRisks(view: ClusterView, topics: readonly TopicDefinition[], nameServers: number): Risk[] {
  const remedy = nameServers === 0 ? "Run two or more with --etcd." : "Start another with the same --etcd.";
  const alone = `There is one name server. While it is down, no broker can fail over and no topic or group can be made. ${remedy}`;
  return [
    ...shardRisks(view),
    ...diskRisks(view),
    ...(nameServers < 2 ? [risk("one-name-server", alone)] : []),
    ...topicRisks(topics, view),
  ].sort((a: Risk, b: Risk): number => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind));
}
