import type { Api } from "../api/api.js";
import type { Directory } from "../api/context.js";
import type { Clock } from "../../common/util/clock.js";
import type { Logger } from "../../common/util/logger.js";
import type { Bind, Listener } from "../../common/rpc/server/listener.js";
import type { Security } from "./security.js";

export interface GatewayPort extends Pick<Listener, "address" | "close"> {
  /** Returns the function that stops it. */
  serve(api: Api, directory: Directory, clock: Clock): () => Promise<void>;
}

/** Takes the port of the RocketMQ gateway. Only a server that has one loads its code. */
export async function bindGateway(
  address: string,
  ignoredNamespaces: readonly string[],
  security: Security,
  logger: Logger,
  bind: Bind,
): Promise<GatewayPort> {
  security.checkListener("--rocketmq", address);
  const { serveGateway } = await import("../rocketmq/gateway.js");
  const { Namespaces } = await import("../rocketmq/namespaces.js");
  const listener = await bind(address, "--rocketmq");
  return {
    address: listener.address,
    close: (): void => listener.close(),
    serve: (api: Api, directory: Directory, clock: Clock) => {
      const { access, tls } = security;
      const namespaces = new Namespaces(directory, access, ignoredNamespaces);
      return serveGateway({ listener, api, access, namespaces, tls, clock, logger });
    },
  };
}
