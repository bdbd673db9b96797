import { createHash, timingSafeEqual } from "node:crypto";
import type { PeerPort } from "../../../cluster/peers/peer-channel.js";
import { GantryError } from "../../../common/model/errors.js";
import { Admission, type CallerKind } from "../../../common/rpc/server/limits/admission.js";
import type { Listener } from "../../../common/rpc/server/listener.js";
import { RpcServer } from "../../../common/rpc/server/rpc-server.js";
import type { CallInfo } from "../../../common/rpc/server/server-stream.js";
import type { ServiceImplementation } from "../../../common/rpc/server/service.js";
import { bearerToken } from "../../api/access/access.js";
import type { Site } from "../node.js";

function digestOf(text: string): Buffer {
  return createHash("sha256").update(text).digest();
}

/** Serves the broker's other processes until the node closes. Any user of the machine can dial, so a secret guards it. */
export function servePrivately(
  site: Site,
  listener: Listener,
  secret: string,
  services: readonly ServiceImplementation[],
): void {
  const screen = (_: string, { metadata }: CallInfo): CallerKind => {
    const token = bearerToken(metadata.get("authorization")[0]?.toString()) ?? "";
    if (timingSafeEqual(digestOf(token), digestOf(secret))) return "node";
    throw new GantryError("UNAUTHENTICATED", "This port is only for the broker's own processes.", {
      hint: "Use the address that it listens on.",
    });
  };
  const server = new RpcServer(listener, services, site.logger, undefined, new Admission(screen));
  site.onClose((): Promise<void> => server.close());
}

export function privatePort(address: string, secret: string): PeerPort {
  return { address, credentials: () => ({ token: secret }) };
}
