/** Replicas repair each other's damage, with or without a leader. This file has both sides of the call. */
import type { MessageInitShape } from "@bufbuild/protobuf";
import {
  type RepairRequest,
  type RepairResponse,
  type RepairResponseSchema,
  Replication,
} from "../../../../gen/gantry/peer/v1/replication_pb.js";
import type { Clock } from "../../../common/util/clock.js";
import { SILENCE_TICKS, TICK_MS } from "../../../common/model/cluster/cluster-timing.js";
import type { Network } from "../../../common/model/cluster/network.js";
import type { LogTransfer } from "../../../engine/log/transfer/log-transfer.js";
import type { Damage } from "../../../engine/log/log-store.js";
import { protocolViolation, type ReplicaName, describeReplica, historyOf } from "../peer-checks.js";
import { lastEpochOf, sharedEnd } from "../history.js";

const REPAIR_BYTES_MAX = 1024 * 1024;

/** Gives bytes only if it is certain that the asking replica had the same bytes at those positions. */
export async function answerRepair(
  log: LogTransfer,
  { committed, forcedAtEpoch }: { committed: number; forcedAtEpoch: number },
  { copy: peer, start, end }: RepairRequest,
): Promise<MessageInitShape<typeof RepairResponseSchema>> {
  if (
    !Number.isSafeInteger(start) ||
    !Number.isSafeInteger(end) ||
    start < 0 ||
    end <= start ||
    end - start > REPAIR_BYTES_MAX
  ) {
    throw protocolViolation(`it asks for positions ${start} to ${end}`);
  }
  // A later epoch began with all that was committed before it, unless a leader was forced in between.
  const isLater = lastEpochOf(peer!) > log.lastEpoch && log.lastEpoch > forcedAtEpoch;
  const bothCommitted = Math.min(committed, isLater ? peer!.end : peer!.committed);
  const shared = Math.max(sharedEnd(peer!, historyOf(log)), bothCommitted);
  if (end > Math.min(shared, log.syncedPosition)) return {};
  const bytes = await log.readForRepair(start, end);
  return typeof bytes === "string" ? { damaged: bytes === "damaged" } : { bytes };
}

export interface RepairOptions {
  readonly log: LogTransfer;
  readonly name: ReplicaName;
  readonly committed: number;
  /** The other replicas' addresses, by broker. */
  readonly peers: ReadonlyMap<string, string>;
  readonly network: Network;
  readonly clock: Clock;
}

export interface RepairOutcome {
  readonly repaired: boolean;
  /** For the bytes that no peer gave: the peers that did not answer, and those that have the same damage. */
  readonly silent: ReadonlySet<string>;
  readonly damagedToo: ReadonlySet<string>;
}

function ask(options: RepairOptions, address: string, start: number, end: number): Promise<RepairResponse | undefined> {
  const { network, clock, name, log, committed } = options;
  return new Promise((resolve) => {
    const finish = (response?: RepairResponse): void => {
      timer.cancel();
      link.close();
      resolve(response);
    };
    const timer = clock.after(SILENCE_TICKS * TICK_MS, finish);
    const link = network.dial(address, Replication.method.repair, { message: finish, closed: (): void => finish() });
    link.send({ copy: describeReplica(name, log, committed), start, end });
  });
}

export async function repairFromPeers(options: RepairOptions, damage: Damage): Promise<RepairOutcome> {
  const silent = new Set<string>();
  const damagedToo = new Set<string>();
  const repaired = await options.log.repair(damage, async (start: number, end: number): Promise<Buffer | undefined> => {
    damagedToo.clear();
    for (const [broker, address] of options.peers) {
      const response = silent.has(broker) ? undefined : await ask(options, address, start, end);
      if (response?.bytes.length === end - start) return Buffer.from(response.bytes);
      if (!response) silent.add(broker);
      else if (response.damaged) damagedToo.add(broker);
    }
    return undefined;
  });
  return { repaired, silent, damagedToo };
}
