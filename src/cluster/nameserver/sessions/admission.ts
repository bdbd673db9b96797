/** Who may hold a session with the name server. */
import type { Registration } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { checkName } from "../../../common/model/names.js";
import type { Catalog } from "../store/catalog.js";
import { REBUILD_HINT } from "../store/store.js";

const BROKERS_MAX = 1024;
const STANDBYS_MAX = 64;

export function checkStandby({ cluster }: Catalog, { clusterId, standby }: Registration, sessionCount: number): void {
  if (clusterId !== "" && clusterId !== cluster!.id) {
    const reason = `The name server at ${quote(standby)} has served another cluster than the one now in etcd.`;
    throw new GantryError("PERMISSION_DENIED", reason, { hint: REBUILD_HINT });
  }
  if (sessionCount >= BROKERS_MAX + STANDBYS_MAX)
    throw new GantryError("LIMIT_EXCEEDED", "The cluster has too many name servers.", { hint: "Three are enough." });
}

/**
 * `running` is the registration of the open session with this name, if any. `localName` is the broker in the name
 * server's own process.
 */
export function checkBroker(
  { cluster, brokers }: Catalog,
  { clusterId, broker }: Registration,
  running: Registration | undefined,
  localName: string | undefined,
): void {
  const name = broker?.name ?? "";
  checkName("broker", name);
  if (clusterId !== "" && clusterId !== cluster!.id) {
    throw new GantryError(
      "PERMISSION_DENIED",
      `The data directory of broker ${quote(name)} belongs to another cluster.`,
      {
        hint: `Check --data and --nameserver. ${REBUILD_HINT}`,
      },
    );
  }
  const known = brokers.get(name);
  if (!known && brokers.size >= BROKERS_MAX) {
    throw new GantryError("LIMIT_EXCEEDED", `A cluster has at most ${BROKERS_MAX} brokers.`, {
      hint: "Use another cluster.",
    });
  }
  if (name === localName || (running && running.broker!.directoryId !== broker!.directoryId && clusterId === "")) {
    throw new GantryError(
      "ADDRESS_UNUSABLE",
      `A broker named ${quote(name)} is already running at ${known?.address}.`,
      {
        hint: "Give this one another --name, or stop that one.",
      },
    );
  }
  if (known && known.directoryId !== broker!.directoryId && clusterId !== "") {
    throw new GantryError(
      "DIRECTORY_UNUSABLE",
      `Broker ${quote(name)} has run on another data directory since this one.`,
      {
        hint: "Start it on that directory, or on an empty one to have it filled from the other replicas.",
      },
    );
  }
}
