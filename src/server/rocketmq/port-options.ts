import type { Listener } from "../../common/rpc/server/listener.js";
import type { ServerTls } from "../../common/rpc/server/tls/server-tls.js";
import type { Clock } from "../../common/util/clock.js";
import type { Logger } from "../../common/util/logger.js";
import type { AccessRules } from "../api/access/access.js";
import type { Api } from "../api/api.js";
import type { Directory } from "../api/context.js";
import type { Namespaces } from "./namespaces.js";

/** What the port of either protocol is served with. */
export interface PortOptions {
  readonly listener: Listener;
  readonly api: Api;
  readonly directory: Directory;
  readonly access: AccessRules;
  readonly namespaces: Namespaces;
  /** With it the port takes TLS only, since a signature seen in the clear can be replayed. */
  readonly tls: ServerTls | undefined;
  /** For waits that clients also measure, such as polls and heartbeats. `advanceClock` does not move it. */
  readonly clock: Clock;
  readonly logger: Logger;
}
