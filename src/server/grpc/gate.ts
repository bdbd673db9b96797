/** Runs before every gRPC handler: identifies the caller, and ends their streams if they are revoked. */
import type { DescMethod } from "@bufbuild/protobuf";
import { type AccessRules, ANONYMOUS, bearerToken, CLUSTER_KEY_NAME, type Principal } from "../api/access/access.js";
import type { Clock } from "../../common/util/clock.js";
import { GantryError } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import type { Screen, CallerKind } from "../../common/rpc/server/limits/admission.js";
import { methodPath } from "../../common/rpc/codec.js";
import { type CallInfo, ServerStream } from "../../common/rpc/server/server-stream.js";
import type { RawUnaryHandler, ServiceImplementation } from "../../common/rpc/server/service.js";
import { audienceOf } from "./rpc-rules.js";

/** Unauthenticated callers must not be able to fill the log. */
const REFUSAL_LOG_INTERVAL_MS = 10_000;

/** Every kind of handler takes its call last. */
type Handler = (...parameters: never[]) => unknown;

function tokenOf({ metadata }: CallInfo): string | undefined {
  return bearerToken(metadata.get("authorization")[0]?.toString());
}

function needsClusterKey(reason: string): GantryError {
  return new GantryError("UNAUTHENTICATED", reason, {
    hint: "Give every node the same --cluster-key file. To add one to a running cluster, see --auth-rollout.",
  });
}

/** The other node may pass this error on to its own clients, which are not at fault. */
function keyChanged(): GantryError {
  const reason = "A link between two nodes was opened with a cluster key that has been removed.";
  return new GantryError("UNAVAILABLE", reason, { hint: "Try again.", retryable: true });
}

export class Gate {
  private readonly principals: WeakMap<CallInfo, Principal> = new WeakMap();
  private refusals: number = 0;
  private loggedAtMs: number = -Infinity;

  constructor(
    private readonly access: AccessRules,
    private readonly clock: Clock,
    private readonly logger: Logger,
  ) {}

  readonly identify: (call: CallInfo) => Principal = (call: CallInfo): Principal => {
    if (!this.access.enforced) return this.access.identify({});
    const principal = this.principalOf(call);
    if (principal === ANONYMOUS) this.access.unsecured?.note(call.getPeer(), "credential", "client");
    return principal;
  };

  /** Rejects an unauthenticated call before its request is read. */
  readonly screen: Screen = (path: string, call: CallInfo): CallerKind => {
    const audience = audienceOf(path);
    if (audience === "anyone") return "unauthenticated";
    this.admit(path, audience === "nodes", call);
    return audience === "nodes" ? "node" : "client";
  };

  guard(services: readonly ServiceImplementation[]): ServiceImplementation[] {
    return services.map((implementation: ServiceImplementation): ServiceImplementation => {
      const handlers = implementation.service.methods.map((method: DescMethod): [string, unknown] => {
        const handler = implementation.handlers[method.localName] as Handler | RawUnaryHandler;
        const audience = audienceOf(methodPath(method));
        if (audience === "anyone" || (audience === "principals" && !this.access.enforced))
          return [method.localName, handler];
        const guarded = (run: Handler): Handler => this.guarded(methodPath(method), audience === "nodes", run);
        return [method.localName, "raw" in handler ? { raw: guarded(handler.raw.bind(handler)) } : guarded(handler)];
      });
      return { ...implementation, handlers: Object.fromEntries(handlers) };
    });
  }

  private principalOf(call: CallInfo): Principal {
    const token = tokenOf(call);
    const principal =
      this.principals.get(call) ??
      this.access.identify(token === undefined ? { certificate: call.getAuthContext().sslPeerCertificate } : { token });
    this.principals.set(call, principal);
    return principal;
  }

  private guarded(path: string, forNodes: boolean, run: Handler): Handler {
    return (...parameters: never[]): unknown => {
      const call = parameters.at(-1)! as CallInfo;
      const principal = this.admit(path, forNodes, call);
      if (call instanceof ServerStream) {
        // End the stream as a shutdown would, so that the writes that it has accepted are still answered.
        const end = (error: GantryError): void => (call.onShutdown ? call.onShutdown(error) : call.end(error));
        call.onClose(this.access.watch(principal, forNodes ? (): void => end(keyChanged()) : end));
        if (principal === ANONYMOUS && this.access.enforced && this.access.unsecured)
          call.onClose(this.access.unsecured.hold(call.getPeer(), "credential", forNodes ? "node" : "client"));
      }
      return run(...parameters);
    };
  }

  private admit(path: string, forNodes: boolean, call: CallInfo): Principal {
    try {
      return forNodes ? this.identifyNode(call) : this.identify(call);
    } catch (caught) {
      this.noteRefusal(path, call, GantryError.from(caught));
      throw caught;
    }
  }

  private identifyNode(call: CallInfo): Principal {
    if (!this.access.enforced) {
      // A node with a cluster key must not trust this one, whose metadata anyone can change.
      if (tokenOf(call) === undefined) return this.identify(call);
      throw needsClusterKey("The calling node has a cluster key, and the node that it called has none.");
    }
    if (this.access.admitsAnonymous === "anyone" && tokenOf(call) === undefined) {
      this.access.unsecured?.note(call.getPeer(), "credential", "node");
      return ANONYMOUS;
    }
    try {
      const principal = this.principalOf(call);
      if (principal.name === CLUSTER_KEY_NAME) return principal;
    } catch {
      // That error's hint is for clients, so a node gets the error below.
    }
    throw needsClusterKey("Only the cluster's nodes may make this call, and the cluster key is missing or wrong.");
  }

  private noteRefusal(method: string, call: CallInfo, { reason }: GantryError): void {
    const refusals = ++this.refusals;
    const nowMs = this.clock.monotonicMs();
    if (nowMs - this.loggedAtMs < REFUSAL_LOG_INTERVAL_MS) return;
    this.loggedAtMs = nowMs;
    this.refusals = 0;
    this.logger.warn({ method, peer: call.getPeer(), reason, refusals }, "Rejected an unauthenticated call");
  }
}
