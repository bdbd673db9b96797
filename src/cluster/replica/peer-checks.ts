/** How a replica describes itself to a peer, and the checks on what a peer says. */
import { create } from "@bufbuild/protobuf";
import { type CopyState, CopyStateSchema } from "../../../gen/gantry/peer/v1/replication_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { checkProtocol, PROTOCOL } from "../../common/model/cluster/protocol.js";
import type { LogTransfer } from "../../engine/log/transfer/log-transfer.js";
import type { History } from "./history.js";

/** Names one replica of one shard. */
export interface ReplicaName {
  readonly clusterId: string;
  readonly shard: number;
  readonly broker: string;
  readonly directoryId: string;
}

export function historyOf(log: Pick<LogTransfer, "epochStarts" | "endPosition">): History {
  return { epochs: log.epochStarts(), end: log.endPosition };
}

export function describeReplica(name: ReplicaName, log: LogTransfer, committed: number): CopyState {
  return create(CopyStateSchema, {
    ...name,
    epochs: [...log.epochStarts()],
    end: log.endPosition,
    committed,
    protocol: PROTOCOL,
  });
}

export function checkCluster(peer: CopyState | undefined, clusterId: string): CopyState {
  checkProtocol(peer?.protocol, `broker ${quote(peer?.broker ?? "")}`, "the broker that it replicates from");
  if (peer?.clusterId === clusterId) return peer;
  throw new GantryError("PERMISSION_DENIED", `Broker ${quote(peer?.broker ?? "")} belongs to another cluster.`, {
    hint: "Check the brokers' addresses and data directories.",
  });
}

/** A peer said something that cannot be true. */
export function protocolViolation(what: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `The other replica is refused: ${what}.`, {
    hint: "Check that every broker runs on its own data directory.",
  });
}
