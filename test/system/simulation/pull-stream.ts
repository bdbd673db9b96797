import { create, fromBinary } from "@bufbuild/protobuf";
import {
  AckRequestSchema,
  type PullRequest,
  type PullResponse,
  PullResponseSchema,
} from "../../../gen/gantry/v1/consumer_pb.js";
import type { ResponseStream } from "../../../src/cluster/routing/response-stream.js";
import type { GantryError } from "../../../src/common/model/errors.js";
import { formatLease, parseLease } from "../../../src/common/model/ids.js";
import { ANONYMOUS, OPEN_ACCESS } from "../../../src/server/api/access/access.js";
import { ConsumerApi } from "../../../src/server/api/consumer/consumer-api.js";
import { Resolver } from "../../../src/server/api/resolver.js";
import type { Cluster } from "./cluster.js";
import type { Machine } from "./machine.js";
import type { RemoteLeaders } from "./remote-leaders.js";
import type { Process } from "./world.js";

const ignore = () => undefined;
const SILENT = { debug: ignore, info: ignore, warn: ignore, error: ignore };

/** The client's end of one pull, which the product's Consumer API serves on a broker. */
export class PullStream<Held> implements ResponseStream {
  /** By lease handle: delivered, and neither handled nor withdrawn yet. */
  readonly held = new Map<string, Held>();
  readonly process: Process;
  private readonly api: ConsumerApi;
  private cause: "ended" | "lost" | undefined;
  private readonly closeListeners: ((cause: "ended" | "lost") => void)[] = [];

  constructor(
    private readonly cluster: Cluster,
    leaders: RemoteLeaders,
    machine: Machine,
    private readonly received: (response: PullResponse) => void,
    private readonly caller = { access: OPEN_ACCESS, principal: ANONYMOUS },
  ) {
    const { access } = caller;
    const directory = machine.roles!.nameServer;
    this.process = machine.process!;
    this.api = new ConsumerApi({
      directory,
      resolver: new Resolver(directory, access, false, SILENT, { logFirstUse: ignore }),
      shards: leaders.lookupFrom(this.process),
      access,
      clock: this.process,
      logger: SILENT,
      address: machine.name,
      broker: machine.name,
    });
  }

  start(request: PullRequest): void {
    const fail = (error: GantryError) => {
      this.cluster.rejectBug(error);
      this.end(error);
    };
    this.process.schedule(0, () => void this.api.pull(this.caller.principal, request, this).catch(fail));
  }

  /** Undefined if the call fails. */
  ack(handle: string) {
    const request = create(AckRequestSchema, { leases: [handle] });
    return this.api.ack(this.caller.principal, request).catch((error) => void this.cluster.rejectBug(error));
  }

  /** Takes these leases out of `held`, and returns what was there. */
  withdraw(spans: PullResponse["withdrawn"]): Held[] {
    const handles = spans.flatMap(({ first, count }) => {
      const { member, number } = parseLease(first)!;
      return Array.from({ length: count }, (_, index) => formatLease(member, number + index));
    });
    const taken = handles.flatMap((handle) => this.held.get(handle) ?? []);
    for (const handle of handles) this.held.delete(handle);
    return taken;
  }

  get closed(): boolean {
    return this.cause !== undefined || !this.process.alive;
  }

  hasRoom(): boolean {
    return true;
  }

  onRoom(): void {}

  write(response: Buffer | readonly Buffer[]): void {
    if (!this.closed) this.received(fromBinary(PullResponseSchema, Buffer.concat([response].flat())));
  }

  end(_?: GantryError, cause: "ended" | "lost" = "ended"): void {
    if (this.closed) return;
    this.cause = cause;
    for (const listener of this.closeListeners.splice(0)) listener(cause);
  }

  onClose(listener: (cause: "ended" | "lost") => void): void {
    if (this.cause) listener(this.cause);
    else this.closeListeners.push(listener);
  }
}
