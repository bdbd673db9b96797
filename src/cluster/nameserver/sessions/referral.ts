import type {
  SessionRequest,
  SessionRequestSchema,
  SessionResponseSchema,
} from "../../../../gen/gantry/peer/v1/registry_pb.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Link, LinkListener } from "../../../common/model/cluster/network.js";
import type { Metadata } from "../metadata/metadata.js";

/**
 * Answers a registration at a node that is not the active name server, with the name servers that it knows. Brokers do
 * it too: one may have taken over the address of a `gantry serve` that the others still dial.
 */
export function refer(
  { nameServers, catalog }: Pick<Metadata, "nameServers" | "catalog">,
  link: Link<typeof SessionResponseSchema>,
): LinkListener<typeof SessionRequestSchema> {
  return {
    message({ step }: SessionRequest): void {
      const isOurs = step.case === "registration" && ["", catalog.cluster?.id].includes(step.value.clusterId);
      if (isOurs) link.send({ step: { case: "nameServers", value: { nameServers: [...nameServers] } } });
      throw new GantryError("NOT_LEADER", "The node at this address is not the active name server.", {
        hint: "If this lasts, check --nameserver, and that etcd has its quorum.",
        retryable: true,
      });
    },
    closed: (): void => undefined,
  };
}
