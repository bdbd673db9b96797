/** What a drain or a forced leader would cost, as the command and the console say it beforehand. */

interface Placement {
  readonly brokers: readonly { readonly name: string; readonly drain?: unknown }[];
  readonly shards: readonly { readonly single: boolean; readonly replicas: readonly string[] }[];
}

interface ForcedLeader {
  readonly shard: number;
  readonly broker: string;
  readonly lostCopies: readonly string[];
  readonly newestKeptAt?: Date | undefined;
  readonly topics: readonly string[];
  readonly topicCount: number;
}

/** How many replicas shards are left with, if that is too few. Undefined if other brokers can take every replica. */
export function replicasLeft({ brokers, shards }: Placement, name: string): 1 | 2 | undefined {
  const left = brokers.filter((one) => one.name !== name && !one.drain).length;
  const losesReplica = shards.some(
    ({ single, replicas }) => !single && replicas.includes(name) && replicas.length > left,
  );
  return losesReplica && (left === 1 || left === 2) ? left : undefined;
}

/** Each is appended to the sentence that names the action. */
export const FEWER_REPLICAS = {
  1: ", leaving each shard with one replica, so that losing a disk loses messages",
  2: ", leaving each shard with two replicas, so that losing either stops sends",
} as const;

export function describeLoss({ shard, broker, lostCopies, newestKeptAt, topics, topicCount }: ForcedLeader): string[] {
  const more = topicCount > topics.length ? ` and ${topicCount - topics.length} more` : "";
  return [
    `Shard ${shard} has lost its in-sync replicas, on ${lostCopies.join(", ")}. If one can be brought back, do that instead.`,
    newestKeptAt
      ? `Broker ${broker} has its messages up to ${newestKeptAt.toISOString()}. Every later one is lost, acknowledged or not.`
      : `Broker ${broker} has none of its messages. All of them are lost, acknowledged or not.`,
    "So are later acknowledgements and transaction outcomes: messages may come again. Offsets jump, and none is reused.",
    `Topics with queues on it: ${topics.join(", ") || "none"}${more}.`,
  ];
}
