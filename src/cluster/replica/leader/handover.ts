/** The two questions of a handover: who should take over, and whether the name server has stored that. */
import type { ReplicaContext } from "../replica-context.js";
import type { Leading } from "../replica-state.js";

/** How long a handover waits for the last writes to commit, and then again for the name server. */
export const HANDOVER_STEP_MS = 2000;

/**
 * Prefers the follower that the name server asks for. A broker that is stopping takes any, and spreads its shards over
 * them. So does a broker with a full disk, if two followers have room, since only then can sends go on.
 */
export function chooseSuccessor(context: ReplicaContext, { engine, leader }: Leading): string | undefined {
  const { name, nameServer } = context;
  const { id, successor } = nameServer.shard(name.shard)!;
  const eligible = leader.eligibleFollowers();
  if (eligible.includes(successor)) return successor;
  const withRoom = eligible.filter((broker) => leader.space.hasRoomOn(broker));
  if (!context.isLeaving() && !(engine.log.spaceShortage && withRoom.length >= 2)) return undefined;
  const staying = withRoom.filter((broker) => !nameServer.broker(broker)?.draining);
  return staying[id % staying.length] ?? withRoom[0] ?? eligible[0];
}

/** Resolves to false if the name server refuses, fails, or does not answer in time. */
export function nameSuccessor(
  { name, nameServer, clock }: ReplicaContext,
  epoch: number,
  successor: string,
): Promise<boolean> {
  return new Promise((resolve): void => {
    const timer = clock.after(HANDOVER_STEP_MS, () => resolve(false));
    void nameServer.changes
      .handOver(name.shard, name.broker, epoch, successor)
      .then(resolve, () => resolve(false))
      .finally(() => timer.cancel());
  });
}
