/** Who still comes without TLS or a credential during a rollout, and so would be refused once it ends. */
import type { Requirement } from "../../../../gen/gantry/v1/access_pb.js";
import type { Clock } from "../../../common/util/clock.js";
import type { Logger } from "../../../common/util/logger.js";

/** Past this, the caller that has been idle longest is forgotten. */
const CALLERS_MAX = 1000;
/** Only this many are logged, so that callers cannot fill the log. */
const LOGGED_MAX = 100;

export type Lack = "tls" | "credential";

export interface UnsecuredCaller {
  readonly host: string;
  readonly lacks: Lack;
  /** The port for a lack of TLS, and the kind of caller for a lack of a credential. */
  readonly via: string;
  /** Its connections, or its streams, that are open now. */
  open: number;
  lastSeenAtMs: number;
}

export class UnsecuredCallers {
  readonly sinceMs: number;
  /** Some callers are not listed, because there were too many. */
  hasOverflowed: boolean = false;
  readonly totals: Record<Lack, number> = { tls: 0, credential: 0 };
  /** The least recently seen comes first. */
  private readonly callers: Map<string, UnsecuredCaller> = new Map();

  constructor(
    readonly requirements: Readonly<Record<Lack, Requirement>>,
    private readonly clock: Clock,
    private readonly logger: Logger,
  ) {
    this.sinceMs = clock.wallMs();
  }

  list(): UnsecuredCaller[] {
    return [...this.callers.values()].reverse();
  }

  /** `peer` is HOST:PORT. */
  note(peer: string, lacks: Lack, via: string): UnsecuredCaller {
    const host = peer.replace(/:\d+$/, "").replace(/^::ffff:/, "");
    const key = `${host} ${lacks} ${via}`;
    const caller = this.callers.get(key) ?? { host, lacks, via, open: 0, lastSeenAtMs: 0 };
    if (!this.callers.delete(key) && this.callers.size < LOGGED_MAX)
      this.logger.warn({ host, lacks, via }, "Admitted a caller that will be refused after the rollout");
    this.callers.set(key, caller);
    caller.lastSeenAtMs = this.clock.wallMs();
    this.totals[lacks]++;
    if (this.callers.size > CALLERS_MAX) {
      this.callers.delete(this.callers.keys().next().value!);
      this.hasOverflowed = true;
    }
    return caller;
  }

  /** Notes a connection or a stream. Returns the function to call when it closes. */
  hold(peer: string, lacks: Lack, via: string): () => void {
    const caller = this.note(peer, lacks, via);
    caller.open++;
    return (): void => {
      caller.open--;
      caller.lastSeenAtMs = this.clock.wallMs();
    };
  }
}
