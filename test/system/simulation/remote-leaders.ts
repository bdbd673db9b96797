// Stands in for the forwarding of a pull between nodes. As in the product, a shard's member works on credit.
import { CreditSink } from "../../../src/cluster/routing/credit-sink.js";
import type { ShardLookup } from "../../../src/cluster/routing/shard-lookup.js";
import { deliveryEncoder } from "../../../src/common/model/encoding/pull-responses.js";
import { GantryError } from "../../../src/common/model/errors.js";
import type {
  CreditAccount,
  GroupRef,
  JoinOptions,
  Membership,
  ShardApi,
} from "../../../src/common/model/shard-api.js";
import type { Client } from "./client.js";
import type { Cluster } from "./cluster.js";
import type { Machine } from "./machine.js";
import type { Process } from "./world.js";

const unavailable = (reason: string) => new GantryError("UNAVAILABLE", reason, { retryable: true });

export class RemoteLeaders {
  /** By shard. Calls never go back to an earlier leader, which may redeliver until it learns that it is deposed. */
  private readonly epochs = new Map<number, number>();

  constructor(
    private readonly cluster: Cluster,
    private readonly client: Client,
  ) {}

  /** Has what a pull and its acknowledgements need. */
  lookupFrom(caller: Process): ShardLookup {
    const shard = (id: number): Partial<ShardApi> => ({
      id,
      defineGroup: async (ref) => this.call(caller, this.leaderOf(id), id, (api) => api.defineGroup(ref)),
      settle: async (...given) => this.call(caller, this.leaderOf(id), id, (api) => api.settle(...given)),
      join: (ref, options, sink) => this.join(caller, id, ref, options, sink.account!),
    });
    return { shardIds: () => [], shard: (id) => shard(id) as ShardApi };
  }

  private leaderOf(shard: number): Machine {
    const epochAt = (machine: Machine) => machine.replica(shard)?.leader?.epoch ?? 0;
    const [newest] = this.client.servers(shard).sort((a, b) => epochAt(b) - epochAt(a));
    if (!newest || epochAt(newest) < (this.epochs.get(shard) ?? 0)) throw unavailable("The shard has no leader.");
    this.epochs.set(shard, epochAt(newest));
    return newest;
  }

  private call<T>(caller: Process, leader: Machine, shard: number, work: (api: ShardApi) => Promise<T>): Promise<T> {
    const answer = this.client.call(leader, shard, work);
    return new Promise((resolve) => {
      const arrive = () => caller.schedule(0, () => resolve(answer));
      answer.then(arrive, arrive);
    });
  }

  /** Returns a function that runs actions in the process, each after a network delay, and in the order of the calls. */
  private channelTo(process: Process): (action: () => void) => void {
    const actions: (() => void)[] = [];
    return (action) => {
      actions.push(action);
      process.schedule(this.cluster.network.delayMs(), () => actions.shift()!());
    };
  }

  private async join(
    caller: Process,
    shard: number,
    ref: GroupRef,
    options: JoinOptions,
    account: CreditAccount,
  ): Promise<Membership> {
    const leader = this.leaderOf(shard);
    const host = leader.process!;
    const [toCaller, toHost] = [this.channelTo(caller), this.channelTo(host)];
    const forwarded: CreditAccount = {
      report: (report) => toCaller(() => account.report(report)),
      changed: (group) => toCaller(() => account.changed(group)),
      end: (error) => toCaller(() => account.end(error)),
    };
    const sink = new CreditSink(forwarded, host, deliveryEncoder(options));
    let joining: Promise<Membership> | undefined;
    let hasLeft = false;
    const hostDied = () => forwarded.end(unavailable("The leader has gone."));
    const callerDied = () => leave("lost");
    const leave = (reason: "lost" | "stopped") => {
      hasLeft = true;
      host.onDeath.delete(hostDied);
      caller.onDeath.delete(callerDied);
      toHost(() => void joining?.then((membership) => membership.leave(reason)).catch(() => undefined));
    };
    host.onDeath.add(hostDied);
    caller.onDeath.add(callerDied);
    const joinThere = (api: ShardApi) =>
      hasLeft ? Promise.reject(unavailable("The caller has gone.")) : (joining = api.join(ref, options, sink));
    const membership = await this.call(caller, leader, shard, joinThere).catch((error: GantryError) => {
      leave("stopped");
      throw error;
    });
    sink.wake = () => membership.wake();
    return {
      handle: membership.handle,
      wake: () => toHost(sink.wake),
      leave,
      remoteCredit: { grant: (amount) => toHost(() => sink.grant(amount)), recall: () => toHost(() => sink.recall()) },
    };
  }
}
