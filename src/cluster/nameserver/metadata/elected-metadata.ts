/**
 * The metadata of one of several name servers. While this name server is active, it owns the store and the registry of
 * brokers. Otherwise it mirrors the active one, as a broker does. During a change-over it answers from the last catalog
 * that it had.
 */
import type {
  CopyReport,
  SessionRequestSchema,
  SessionResponseSchema,
} from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { Clock } from "../../../common/util/clock.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Link, LinkListener, Network } from "../../../common/model/cluster/network.js";
import type { Catalog } from "../store/catalog.js";
import type { Election } from "../store/election.js";
import { type Decision, Metadata, type NameServerInfo } from "./metadata.js";
import { MirroredMetadata } from "./mirrored-metadata.js";
import { refer } from "../sessions/referral.js";
import type { Registry } from "../sessions/registry.js";
import { type Store, storeBehind } from "../store/store.js";
import { StoredMetadata } from "./stored-metadata.js";

export interface ElectedOptions {
  readonly election: Election;
  /** Where the other nodes reach this name server. */
  readonly address: string;
  readonly network: Network;
  readonly clock: Clock;
  readonly logger: Logger;
  /** Readies the metadata at the start of a term. */
  prepare(metadata: StoredMetadata): Promise<void>;
  newRegistry(metadata: StoredMetadata): Registry;
}

export class ElectedMetadata extends Metadata {
  /** Resolves when the catalog is first filled. Rejects if that is refused. */
  readonly ready: Promise<void>;
  /** Set while it is active. */
  registry: Registry | undefined;
  private source: StoredMetadata | MirroredMetadata | undefined;
  private unwatch: (() => void) | undefined;
  /** The store of the current term, from before it is loaded. */
  private store: Store | undefined;
  private becomeReady!: () => void;
  private giveUp!: (error: GantryError) => void;
  private lastErrorCode: string | undefined;
  private closed: boolean = false;

  constructor(private readonly options: ElectedOptions) {
    super();
    this.ready = new Promise((resolve: () => void, reject: (error: GantryError) => void): void => {
      this.becomeReady = resolve;
      this.giveUp = reject;
    });
    this.standBy();
    options.election.start({
      elected: (store: Store): void => void this.takeOver(store),
      deposed: (): void => this.stepDown(),
      members: (all: readonly NameServerInfo[]): void => this.updateNameServers(all),
      failed: (caught: unknown): void => this.onError(GantryError.from(caught)),
    });
  }

  override isStale(): boolean {
    return this.source!.isStale();
  }

  change<Result>(decide: (catalog: Catalog) => Decision<Result>): Promise<Result> {
    return this.source!.change(decide);
  }

  reports(): Promise<CopyReport[]> {
    if (this.source instanceof MirroredMetadata) return this.source.reports();
    return Promise.resolve(this.registry?.reports() ?? []);
  }

  accept(link: Link<typeof SessionResponseSchema>): LinkListener<typeof SessionRequestSchema> {
    return this.registry?.accept(link) ?? refer(this, link);
  }

  async close(): Promise<void> {
    this.closed = true;
    this.leaveSource();
    await this.options.election.close();
  }

  private async takeOver(store: Store): Promise<void> {
    const { election, logger } = this.options;
    this.store = store;
    try {
      const metadata = await StoredMetadata.load(store);
      const isBehind = this.catalog.brokers.size > 0 && !metadata.catalog.continues(this.catalog);
      if (isBehind) metadata.refusal = storeBehind("this name server");
      else await this.options.prepare(metadata);
      if (this.store !== store) return;
      this.leaveSource();
      metadata.nameServers = this.nameServers;
      this.registry = this.options.newRegistry(metadata);
      if (metadata.refusal) {
        this.source = metadata;
        return logger.error({}, metadata.refusal.message);
      }
      this.follow(metadata);
      this.adopt(metadata.catalog);
      this.lastErrorCode = undefined;
      logger.info({ revision: metadata.catalog.revision }, "This name server is the active one");
    } catch (caught) {
      if (this.store !== store) return;
      this.onError(GantryError.from(caught));
      election.resign();
    }
  }

  private stepDown(): void {
    this.store = undefined;
    if (!this.registry) return;
    this.options.logger.warn({}, "This name server is no longer the active one");
    this.updateNameServers(
      this.nameServers.map((one) => (one.address === this.options.address ? { ...one, active: false } : one)),
    );
    this.leaveSource();
    this.standBy();
  }

  private standBy(): void {
    if (this.closed) return;
    const { address, network, clock, logger } = this.options;
    const mirror = new MirroredMetadata({
      ...{ addresses: [], clusterId: "", standby: address, catalog: this.catalog, network, clock, logger },
      reports: (): CopyReport[] => [],
      refused: (error: GantryError): void => this.giveUp(error),
    });
    mirror.nameServers = this.nameServers;
    this.follow(mirror);
    void mirror.ready.then((): void => void (this.source === mirror && this.becomeReady()));
  }

  private follow(source: StoredMetadata | MirroredMetadata): void {
    this.source = source;
    this.unwatch = source.watch((keys: readonly string[]): void => {
      this.catalog = source.catalog;
      this.announce(keys);
    });
    if (source instanceof StoredMetadata) this.becomeReady();
  }

  private leaveSource(): void {
    this.unwatch?.();
    this.registry?.close();
    this.registry = undefined;
    void this.source?.close();
  }

  private updateNameServers(all: readonly NameServerInfo[]): void {
    this.nameServers = this.source!.nameServers = all;
    this.registry?.tellNameServers();
  }

  private onError(error: GantryError): void {
    if (!error.retryable) this.giveUp(error);
    if (this.isStale()) this.updateNameServers(this.withNoneActive());
    if (this.lastErrorCode !== error.code) this.options.logger.error({ error: error.message }, "Waiting for etcd");
    this.lastErrorCode = error.code;
  }
}
