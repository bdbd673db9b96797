/**
 * The name server's end of one broker's stream. The broker gets a listing of the metadata, and then every later change
 * in order. The answer to a compare-and-swap follows the change that it made.
 */
import type {
  CopyReport,
  Heartbeat,
  Registration,
  SessionResponseSchema,
  Swap,
} from "../../../../gen/gantry/peer/v1/registry_pb.js";
import { HEARTBEAT_TICKS } from "../../../common/model/cluster/cluster-timing.js";
import { errorToProto } from "../../../common/model/encoding/error-proto.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Link } from "../../../common/model/cluster/network.js";
import { inParts } from "../../../common/model/cluster/sizes.js";
import type { Catalog } from "../store/catalog.js";
import type { NameServerInfo } from "../metadata/metadata.js";
import { entryBytes, fromWireWrites, toWireWrites, wireBytes, type WireWrites } from "../store/store-change.js";
import type { StoreChange } from "../store/store.js";

const HELD_CHANGES_MAX = 10;

export class BrokerSession {
  reports: Map<number, CopyReport> = new Map();
  silentTicks: number = 0;
  changesSent: number = 0;
  changesSeen: number = 0;
  /**
   * Changes that are counted as sent but held back. They leave together, once the broker has confirmed the earlier
   * ones.
   */
  private held: (WireWrites & { revision: bigint })[] = [];
  private listed: boolean = false;
  private quietTicks: number = 0;

  constructor(
    readonly link: Link<typeof SessionResponseSchema>,
    readonly registration: Registration,
  ) {}

  onHeartbeat({ reports, changesSeen }: Pick<Heartbeat, "reports" | "changesSeen">): void {
    this.reports = new Map(reports.map((report: CopyReport) => [report.shard, report]));
    this.changesSeen = changesSeen;
    this.flushIfDue();
  }

  /** Sends all of the metadata, unless the caller has it. Every later change follows it. */
  list(catalog: Catalog): void {
    const { digest, revision } = this.registration;
    const unchanged = revision === catalog.revision && catalog.digest().equals(digest);
    const parts = [...inParts(unchanged ? [] : catalog.entries(), entryBytes)];
    const last = { entries: parts.pop() ?? [], last: true, revision: catalog.revision, unchanged };
    for (const entries of parts) this.link.send({ step: { case: "listing", value: { entries } } });
    this.link.send({ step: { case: "listing", value: last } });
    this.listed = true;
  }

  sendNameServers(nameServers: readonly NameServerInfo[]): void {
    if (this.listed && nameServers.length > 0)
      this.link.send({ step: { case: "nameServers", value: { nameServers: [...nameServers] } } });
  }

  push(writes: StoreChange["writes"], revision: number): void {
    if (!this.listed) return;
    this.changesSent++;
    this.held.push({ revision: BigInt(revision), ...toWireWrites(writes) });
    this.flushIfDue();
  }

  answer(request: Swap, swap: (change: StoreChange) => Promise<boolean>): void {
    const { number } = request;
    swap({ expected: new Map(Object.entries(request.expected)), writes: fromWireWrites(request) }).then(
      (swapped: boolean): void => {
        this.flush();
        this.link.send({ step: { case: "swapAnswer", value: { number, swapped } } });
      },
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

  private flushIfDue(): void {
    if (this.changesSeen + this.held.length >= this.changesSent || this.held.length >= HELD_CHANGES_MAX) this.flush();
  }

  private flush(): void {
    for (const changes of inParts(this.held.splice(0), wireBytes))
      this.link.send({ step: { case: "change", value: { changes } } });
  }
}
