import { create } from "@bufbuild/protobuf";
import { type CopyState, CopyStateSchema } from "../../../gen/gantry/peer/v1/replication_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { checkProtocol, PROTOCOL } from "../../common/model/protocol.js";
import type { LogTransfer } from "../../engine/log/transfer/log-transfer.js";
import type { History } from "./history.js";

/** Names one copy of one shard. */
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

export function checkCluster(copy: CopyState | undefined, clusterId: string): CopyState {
  checkProtocol(copy?.protocol, `broker ${quote(copy?.broker ?? "")}`, "the broker that it copies from");
  if (copy?.clusterId === clusterId) return copy;
  throw new GantryError("PERMISSION_DENIED", `Broker ${quote(copy?.broker ?? "")} belongs to another cluster.`, {
    hint: "Check the brokers' addresses and data directories.",
  });
}

/** A peer said something that cannot be true. */
export function protocolViolation(what: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", `The other copy is refused: ${what}.`, {
    hint: "Check that every broker runs on its own data directory.",
  });
}
