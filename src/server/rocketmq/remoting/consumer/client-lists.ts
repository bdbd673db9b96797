/**
 * Tells the shards which clients of each group are connected here, and learns of those on other brokers and workers.
 * When a list changes, its clients are told to divide the queues again.
 */
import { randomId } from "../../../../common/model/ids.js";
import type { Timer } from "../../../../common/util/clock.js";
import type { GroupName } from "../../../api/consumer/offset-api.js";
import type { FrontContext } from "../service.js";

const ANNOUNCE_INTERVAL_MS = 1000;

export interface Listed {
  readonly clientId: string;
  listChanged(): void;
}

export class ClientList {
  readonly local: Set<Listed> = new Set();
  /** Of all processes, as last heard. */
  clients: readonly string[] | undefined;
  /** Why the last announcement failed. */
  error: unknown;
  /** The clients of other processes, in the last complete list. */
  private elsewhere: readonly string[] = [];
  private last: Promise<void> = Promise.resolve();
  private queued: Promise<void> | undefined;
  private timer: Timer | undefined;

  constructor(
    private readonly context: FrontContext,
    private readonly name: GroupName,
    private readonly front: string,
    private readonly emptied: () => void,
  ) {}

  /** Resolves after an announcement that began after this call. It never fails. */
  refresh(): Promise<void> {
    return (this.queued ??= this.last = this.last.then(() => this.announce()));
  }

  stop(): void {
    this.timer?.cancel();
  }

  private async announce(): Promise<void> {
    const { api, clock } = this.context;
    this.queued = undefined;
    this.stop();
    const own = new Set([...this.local].map(({ clientId }) => clientId));
    try {
      const { clients, isPartial } = await api.offsets.announce(this.name, { front: this.front, clients: [...own] });
      this.error = undefined;
      // A new leader's short list would make every client take queues that others still have.
      if (!isPartial) this.elsewhere = clients.filter((client) => !own.has(client));
      this.learn(isPartial ? [...new Set([...clients, ...this.elsewhere])].sort() : clients);
    } catch (caught) {
      this.error = caught;
    }
    if (this.queued) return;
    if (this.local.size === 0) this.emptied();
    else if (!this.context.closed()) this.timer = clock.after(ANNOUNCE_INTERVAL_MS, () => void this.refresh());
  }

  private learn(clients: readonly string[]): void {
    const before = this.clients;
    this.clients = clients;
    if (before?.length === clients.length && before.every((client, index) => client === clients[index])) return;
    for (const member of this.local) member.listChanged();
  }
}

export class ClientLists {
  private readonly lists: Map<string, ClientList> = new Map();
  private readonly front: string = randomId();

  constructor(private readonly context: FrontContext) {}

  add(name: GroupName, member: Listed): ClientList {
    const key = `${name.topic}/${name.group}`;
    let list = this.lists.get(key);
    if (!list)
      this.lists.set(key, (list = new ClientList(this.context, name, this.front, () => this.lists.delete(key))));
    list.local.add(member);
    void list.refresh();
    return list;
  }

  close(): void {
    for (const list of this.lists.values()) list.stop();
  }
}
