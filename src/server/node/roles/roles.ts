/**
 * A process plays the role of a name server, of a broker, or of both. The files in this folder start each role without
 * its transport, so that a simulation can run them on a network of its own.
 */
import type { SessionRequestSchema, SessionResponseSchema } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { Identity } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { Metadata } from "../../../cluster/nameserver/metadata/metadata.js";
import type { StoreChange } from "../../../cluster/nameserver/store/store.js";
import { Broker } from "../../../cluster/broker/broker.js";
import type { Clock } from "../../../common/util/clock.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Acceptor, Network } from "../../../common/model/cluster/network.js";
import { NameServer } from "../../../cluster/nameserver/name-server.js";
import { Registry } from "../../../cluster/nameserver/sessions/registry.js";
import type { Disk } from "../../../engine/log/disk/disk.js";
import type { Cleanup } from "../node.js";

export interface RoleOptions {
  readonly data: string;
  readonly disk: Disk;
  readonly clock: Clock;
  readonly logger: Logger;
  onClose(cleanup: Cleanup): void;
}

export interface BrokerPlace {
  readonly address: string;
  readonly advertised: boolean;
  readonly zone?: string | undefined;
  readonly segmentBytes?: number | undefined;
  readonly network: Network;
}

/** What starting a role asks of a broker, whether its replicas are in this process or in workers. */
export type ReplicaHost = Pick<Broker, "openLoneShards" | "start" | "loneShardsServe" | "reports" | "watch" | "close">;

/** Metadata that also takes changes which another process has decided. */
export type SharedMetadata = Metadata & { swap(change: StoreChange): Promise<boolean> };

/** Makes the host, and has it closed with the node. */
export type NewHost<Host extends ReplicaHost> = (
  options: RoleOptions & BrokerPlace,
  identity: Identity,
  nameServer: NameServer,
  metadata: SharedMetadata,
) => Host;

export interface Roles<Host = Broker> {
  readonly clusterId: string;
  readonly nameServer: NameServer;
  /** Set while it is the active name server. */
  readonly registry?: Registry | undefined;
  readonly acceptSession: Acceptor<typeof SessionRequestSchema, typeof SessionResponseSchema>;
  readonly broker?: Host;
  readonly brokerName?: string;
}

export function whenAborted(signal: AbortSignal | undefined, reason: string): Promise<never> {
  return new Promise((_, reject: (error: GantryError) => void): void => {
    const cancel = (): void => reject(new GantryError("CANCELLED", reason));
    if (signal?.aborted) cancel();
    signal?.addEventListener("abort", cancel, { once: true });
  });
}
