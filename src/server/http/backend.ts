import type { CallInfo } from "../../common/rpc/server/server-stream.js";
import type { ServiceImplementation } from "../../common/rpc/server/service.js";

/** What the HTTP port serves. */
export interface Backend {
  /** The very handlers that gRPC calls, so that both have the same checks, limits and access rules. */
  readonly services: readonly ServiceImplementation[];
  /** The text of /metrics, in Prometheus's format. It throws a GantryError to refuse the caller. */
  readonly metrics?: ((call: CallInfo) => Promise<string>) | undefined;
  /** Throws if the caller is not authenticated. It is called before the body is read. */
  readonly screen?: (call: CallInfo) => unknown;
}
