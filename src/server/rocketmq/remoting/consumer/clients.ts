/** The consumers of each connection. One is gone when it says so, when its connection closes, or when it falls silent. */
import type { Timer } from "../../../../common/util/clock.js";
import { ANY_TOPIC } from "../../../api/access/access.js";
import type { Peer } from "../peer.js";
import type { Request } from "../request.js";
import { ClientGroup } from "./client-group.js";
import type { ConsumerContext } from "./context.js";

/** Heartbeats come every 30 s. A client that has sent none is known only by its pulls, which come every few seconds. */
const SILENCE_MS = { described: 120_000, unknown: 40_000 };
const SWEEP_INTERVAL_MS = 5000;

export class Clients {
  /** By Gantry's name of the group. */
  private readonly byPeer: Map<Peer, Map<string, ClientGroup>> = new Map();
  private timer: Timer | undefined;

  constructor(private readonly context: ConsumerContext) {}

  groupsOf(peer: Peer): Iterable<ClientGroup> {
    return this.byPeer.get(peer)?.values() ?? [];
  }

  group(request: Request, clientName: string = request.text("consumerGroup")): ClientGroup {
    const { context } = this;
    const { peer, principal } = request;
    const name = request.groupOf(clientName);
    let group = this.byPeer.get(peer)?.get(name);
    if (!group) {
      context.access.check(principal, "consume", ANY_TOPIC);
      group = new ClientGroup(context, peer, name, clientName);
      this.add(peer, group);
    }
    group.seenAtMs = context.clock.monotonicMs();
    return group;
  }

  async unregister(request: Request, clientName: string): Promise<void> {
    const groups = this.byPeer.get(request.peer);
    const group = groups?.get(request.groupOf(clientName));
    if (!group) return;
    groups!.delete(group.name);
    await group.commitsDone();
    group.close(false);
  }

  close(): void {
    this.timer?.cancel();
    for (const peer of this.byPeer.keys()) this.forget(peer);
  }

  private add(peer: Peer, group: ClientGroup): void {
    const known = this.byPeer.get(peer);
    this.byPeer.set(peer, (known ?? new Map<string, ClientGroup>()).set(group.name, group));
    // On a closed connection this runs at once, but the requests that were read before it closed are still to start.
    if (!known) peer.onClose(() => queueMicrotask(() => this.forget(peer)));
    if (!this.context.closed()) this.timer ??= this.context.clock.after(SWEEP_INTERVAL_MS, () => this.sweep());
  }

  private forget(peer: Peer): void {
    for (const group of this.groupsOf(peer)) group.close(!this.context.closed());
    this.byPeer.delete(peer);
  }

  private sweep(): void {
    const { clock } = this.context;
    const nowMs = clock.monotonicMs();
    for (const groups of this.byPeer.values()) {
      for (const group of groups.values()) {
        for (const { popped } of group.subscriptions.values()) popped.dropEnded(nowMs);
        group.retries.releaseIfGivenUp(nowMs);
        if (nowMs - group.seenAtMs < SILENCE_MS[group.description ? "described" : "unknown"]) continue;
        groups.delete(group.name);
        group.close(true);
      }
    }
    this.timer = this.byPeer.size > 0 ? clock.after(SWEEP_INTERVAL_MS, () => this.sweep()) : undefined;
  }
}
