import type {
  CopyReport,
  Heartbeat,
  Registration,
  SessionResponseSchema,
  Swap,
} from "../../gen/gantry/peer/v1/registry_pb.js";
import { HEARTBEAT_TICKS } from "../model/cluster-timing.js";
import { errorToProto } from "../model/error-proto.js";
import { GantryError } from "../model/errors.js";
import type { Link } from "../model/network.js";
import type { Catalog } from "./catalog.js";
import type { NameServerInfo } from "./metadata.js";
import { fromWireWrites, toWireWrites } from "./store-change.js";
import type { StoreChange, StoreEntry } from "./store.js";

const LISTING_BYTES = 1024 * 1024;

/** The name server's end of one broker's stream. */
export class BrokerSession {
  readonly link: Link<typeof SessionResponseSchema>;
  readonly registration: Registration;
  reports: Map<number, CopyReport> = new Map();
  silentTicks: number = 0;
  changesSent: number = 0;
  changesSeen: number = 0;
  private listed: boolean = false;
  private quietTicks: number = 0;

  constructor(link: BrokerSession["link"], registration: Registration) {
    this.link = link;
    this.registration = registration;
  }

  heard({ reports, changesSeen }: Pick<Heartbeat, "reports" | "changesSeen">): void {
    this.reports = new Map(reports.map((report: CopyReport) => [report.shard, report]));
    this.changesSeen = changesSeen;
  }

  /** Sends all of the metadata, unless the caller has it. Every later change follows it. */
  list(catalog: Catalog): void {
    const { digest, revision } = this.registration;
    const unchanged = revision === catalog.revision && catalog.digest().equals(digest);
    let entries: StoreEntry[] = [];
    let bytes = 0;
    for (const entry of unchanged ? [] : catalog.entries()) {
      entries.push(entry);
      if ((bytes += entry.key.length + entry.value.length) < LISTING_BYTES) continue;
      this.link.send({ step: { case: "listing", value: { entries } } });
      entries = [];
      bytes = 0;
    }
    this.link.send({
      step: { case: "listing", value: { entries, last: true, revision: catalog.revision, unchanged } },
    });
    this.listed = true;
  }

  tell(nameServers: readonly NameServerInfo[]): void {
    if (this.listed && nameServers.length > 0)
      this.link.send({ step: { case: "nameServers", value: { nameServers: [...nameServers] } } });
  }

  push(writes: StoreChange["writes"], revision: number): void {
    if (!this.listed) return;
    this.changesSent++;
    this.link.send({ step: { case: "change", value: { revision: BigInt(revision), ...toWireWrites(writes) } } });
  }

  answer(request: Swap, swap: (change: StoreChange) => Promise<boolean>): void {
    const { number } = request;
    swap({ expected: new Map(Object.entries(request.expected)), writes: fromWireWrites(request) }).then(
      (swapped: boolean): void => this.link.send({ step: { case: "swapAnswer", value: { number, swapped } } }),
      (caught: unknown): void =>
        this.link.send({
          step: { case: "swapAnswer", value: { number, error: errorToProto(GantryError.from(caught)) } },
        }),
    );
  }

  tick(): void {
    this.silentTicks++;
    if (++this.quietTicks < HEARTBEAT_TICKS) return;
    this.quietTicks = 0;
    this.link.send({});
  }
}
