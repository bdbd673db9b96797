import type { ShardRecord } from "../../gen/gantry/store/v1/metadata_pb.js";
import type { Timer } from "../model/clock.js";
import { GantryError, quote } from "../model/errors.js";
import type { ShardApi } from "../model/shard-api.js";
import { Leader } from "../replication/leader.js";
import type { ShardCopy } from "../shard/shard-copy.js";
import { reconcile } from "./reconcile.js";
import type { ReplicaContext } from "./replica-context.js";

/** Whoever changes a definition tells the shards. This is for when that failed. */
const RECONCILE_DELAY_MS = 1000;

/** One epoch of leading a shard. It serves calls while it is in touch with its in-sync set. */
export class Leadership {
  readonly leader: Leader;
  /** Set while it serves. */
  api: ShardApi | undefined;
  private readonly context: ReplicaContext;
  private readonly copy: ShardCopy;
  private readonly unwatch: () => void;
  private waitingFor: readonly string[] = [];
  /** Counts the starts and ends of service, so that a late step of an earlier one does nothing. */
  private turn: number = 0;
  private reconcileTimer: Timer | undefined;

  constructor(context: ReplicaContext, copy: ShardCopy, record: ShardRecord) {
    const { name, nameServer, clock, logger } = context;
    this.context = context;
    this.copy = copy;
    this.leader = new Leader({
      log: copy.log,
      broker: name.broker,
      record,
      clock,
      logger,
      propose: (version: number, inSync: readonly string[]) => nameServer.setInSync(name.shard, version, inSync),
      committed: (position: number): void => copy.commit(position),
      waitingFor: (brokers: readonly string[]): void => this.touchChanged(brokers),
    });
    this.unwatch = nameServer.watchDefinitions((): void => this.reconcileSoon());
    this.serve();
  }

  /** Why it does not serve. */
  get unavailable(): GantryError {
    const { shard } = this.context.name;
    if (this.waitingFor.length === 0) {
      return new GantryError("UNAVAILABLE", `Shard ${shard} is starting a new epoch.`, {
        hint: "Try again shortly.",
        retryable: true,
      });
    }
    const brokers = this.waitingFor.map(quote).join(" and ");
    return new GantryError(
      "UNAVAILABLE",
      `Shard ${shard} needs a second in-sync copy, and is waiting for broker ${brokers}.`,
      {
        hint: "Bring a broker back; see which are down with: gantry cluster status",
        retryable: true,
      },
    );
  }

  stop(error: GantryError): void {
    this.unwatch();
    this.leader.stop();
    this.pause(error);
  }

  private touchChanged(brokers: readonly string[]): void {
    const wasInTouch = this.waitingFor.length === 0;
    this.waitingFor = brokers;
    if (brokers.length === 0) return this.serve();
    if (!wasInTouch) return;
    this.context.logger.error(
      { shard: this.context.name.shard, waitingFor: brokers },
      "A shard takes no calls until it has a second copy",
    );
    this.pause(this.unavailable);
  }

  private pause(error: GantryError): void {
    this.turn++;
    this.api = undefined;
    this.reconcileTimer?.cancel();
    this.reconcileTimer = undefined;
    this.copy.rest(error);
    this.context.changed();
  }

  private serve(): void {
    const { leader, copy, context } = this;
    const turn = ++this.turn;
    const start = async (): Promise<void> => {
      const api = await copy.lead({
        epoch: leader.epoch,
        appended: () => leader.appended(),
        mayRemove: () => !leader.hasLearner,
        topics: () => context.nameServer.assignment(context.name.shard).topics,
      });
      await this.reconcile(api);
      if (turn !== this.turn || copy.failure) return;
      this.api = api;
      context.logger.debug({ shard: api.id, epoch: leader.epoch }, "Serving a shard");
      context.changed();
      // For changes made meanwhile, which found the shard not serving yet.
      await this.reconcile(api);
    };
    // It rejects only when the duty ends, and whoever ended it knows why.
    start().catch((err: unknown): void =>
      context.logger.debug({ shard: context.name.shard, err }, "A shard did not start"),
    );
  }

  private reconcileSoon(): void {
    if (!this.api) return;
    this.reconcileTimer ??= this.context.clock.after(RECONCILE_DELAY_MS, (): void => {
      this.reconcileTimer = undefined;
      if (this.api) void this.reconcile(this.api);
    });
  }

  /** Never fails: the shard can serve without the name server. */
  private async reconcile(api: ShardApi): Promise<void> {
    try {
      await reconcile(api, this.copy.definitions(), this.context.nameServer);
    } catch (err) {
      this.context.logger.debug({ shard: api.id, err }, "A shard is not in step with the name server yet");
      this.reconcileSoon();
    }
  }
}
