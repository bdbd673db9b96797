/**
 * The clients that a gateway knows. Their number is bounded. A client that has been silent for a minute departs, and is
 * forgotten once it holds nothing.
 */
import { Code } from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import type { ProducerApi } from "../../../api/producer/producer-api.js";
import type { Clock, Timer } from "../../../../common/util/clock.js";
import { LIMITS } from "../../../../common/model/limits.js";
import type { GatewayCaller } from "./caller.js";
import { Session } from "./session.js";
import { Refusal } from "../status.js";

const SESSIONS_MAX = 50_000;
/** What a principal may have, however many the others have. */
const ASSURED_SESSIONS = 100;
const SWEEP_MS = 5000;
/** A client with no Telemetry stream here is gone after six missed heartbeats. */
const SILENCE_MS = 60_000;

/** The key includes the principal, so that one principal cannot act as another's client. */
function keyOf({ principal, namespace, clientId }: GatewayCaller): string {
  return JSON.stringify([principal.name, namespace.slice(0, LIMITS.nameCharacters), clientId]);
}

export class Sessions {
  private readonly byKey: Map<string, { session: Session; principal: string }> = new Map();
  private readonly countByPrincipal: Map<string, number> = new Map();
  private sweeper: Timer | undefined;

  constructor(
    private readonly producer: ProducerApi,
    private readonly clock: Clock,
  ) {}

  /** Also records that the client is alive. */
  find(caller: GatewayCaller): Session | undefined {
    const session = this.byKey.get(keyOf(caller))?.session;
    if (session) session.lastSeenMs = this.clock.monotonicMs();
    return session;
  }

  open(caller: GatewayCaller): Session {
    const known = this.find(caller);
    if (known) return known;
    if (caller.clientId === "") throw new Refusal(Code.CLIENT_ID_REQUIRED, "The x-mq-client-id header is missing.");
    const principal = caller.principal.name;
    const own = this.countByPrincipal.get(principal) ?? 0;
    if (this.byKey.size >= SESSIONS_MAX && own >= ASSURED_SESSIONS) {
      throw new Refusal(Code.TOO_MANY_REQUESTS, `This gateway has ${SESSIONS_MAX} clients. Use another broker's.`);
    }
    this.byKey.set(keyOf(caller), { session: new Session(caller.clientId, this.producer, this.clock), principal });
    this.countByPrincipal.set(principal, own + 1);
    this.sweeper ??= this.clock.after(SWEEP_MS, (): void => this.sweep());
    return this.find(caller)!;
  }

  close(): void {
    this.sweeper?.cancel();
    for (const { session } of this.byKey.values()) session.close();
    this.byKey.clear();
    this.countByPrincipal.clear();
  }

  private sweep(): void {
    const silentSinceMs = this.clock.monotonicMs() - SILENCE_MS;
    for (const [key, { session, principal }] of this.byKey) {
      if (session.isConnected || session.lastSeenMs > silentSinceMs) continue;
      session.depart("lost");
      if (!session.isEmpty) continue;
      this.byKey.delete(key);
      const left = this.countByPrincipal.get(principal)! - 1;
      if (left > 0) this.countByPrincipal.set(principal, left);
      else this.countByPrincipal.delete(principal);
    }
    this.sweeper = this.byKey.size > 0 ? this.clock.after(SWEEP_MS, (): void => this.sweep()) : undefined;
  }
}
