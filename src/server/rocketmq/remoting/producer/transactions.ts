/** Half messages and their outcomes. A producer group is a transaction group. */
import { create } from "@bufbuild/protobuf";
import { EndTransactionRequestSchema } from "../../../../../gen/gantry/v1/producer_pb.js";
import {
  Outcome,
  type TransactionOptions,
  TransactionOptionsSchema,
} from "../../../../../gen/gantry/v1/transaction_pb.js";
import { untilLed } from "../../failures.js";
import { PROPERTY } from "../messages/properties.js";
import type { Peer } from "../peer.js";
import type { Request } from "../request.js";
import type { Answer, FrontContext } from "../service.js";
import { SYS_FLAG } from "../wire/codes.js";
import { GROUPS_PER_CONNECTION_MAX, ProducerGroups } from "./check-backs.js";
import { wholeNumber } from "./own-properties.js";
import { propertiesOf, type SendRequest } from "./send-request.js";

/** Every Java client has this producer, for its own use. */
const INNER_GROUP = "CLIENT_INNER_PRODUCER";
/** Nobody waits for the answer to an outcome. One that is given up is asked for again by a check-back. */
const END_WAIT_MS = 10_000;
const OUTCOMES: ReadonlyMap<number, Outcome> = new Map([
  [SYS_FLAG.commit, Outcome.COMMIT],
  [SYS_FLAG.rollback, Outcome.ROLLBACK],
]);

export class Transactions {
  private readonly groups: WeakMap<Peer, ProducerGroups> = new WeakMap();
  private readonly counts: { streams: number } = { streams: 0 };

  constructor(private readonly context: FrontContext) {}

  /** A producer may send before its first heartbeat, so this registers it too. */
  optionsOf(request: Request, send: SendRequest): TransactionOptions {
    const properties = propertiesOf(send);
    const clientGroup = properties.get(PROPERTY.producerGroup) ?? send.group;
    const groups = this.groupsOf(request.peer);
    groups.join(request, clientGroup);
    const firstCheckMs = wholeNumber(PROPERTY.firstCheckSeconds, properties.get(PROPERTY.firstCheckSeconds)) * 1000;
    return create(TransactionOptionsSchema, {
      group: request.groupOf(clientGroup),
      producer: groups.producer,
      firstCheckMs: firstCheckMs > 0 ? BigInt(firstCheckMs) : undefined,
    });
  }

  /** Registers every producer for check-backs: a heartbeat does not say which of them use transactions. */
  heartbeat(request: Request, producers: unknown): void {
    if (!Array.isArray(producers)) return;
    for (const producer of producers.slice(0, GROUPS_PER_CONNECTION_MAX) as ({ groupName?: unknown } | null)[]) {
      const name = producer?.groupName;
      if (typeof name === "string" && name !== INNER_GROUP) this.groupsOf(request.peer).join(request, name);
    }
  }

  unregister(request: Request): void {
    const name = request.fields.producerGroup;
    if (name) this.groups.get(request.peer)?.leave(name);
  }

  async end(request: Request): Promise<Answer> {
    const { api, clock, closed } = this.context;
    const outcome = OUTCOMES.get(request.integer("commitOrRollback")) ?? Outcome.UNKNOWN;
    // Only as the answer to a check-back does "unknown" count towards parking.
    if (outcome === Outcome.UNKNOWN && request.fields.fromTransactionCheck !== "true") return {};
    const ending = create(EndTransactionRequestSchema, { id: request.text("transactionId"), outcome });
    const shouldGiveUp = (waitedMs: number): boolean => waitedMs >= END_WAIT_MS || closed();
    await untilLed(clock, shouldGiveUp, () => api.producer.endTransaction(request.principal, ending));
    return {};
  }

  private groupsOf(peer: Peer): ProducerGroups {
    let groups = this.groups.get(peer);
    if (!groups) this.groups.set(peer, (groups = new ProducerGroups(this.context.api.producer, peer, this.counts)));
    return groups;
  }
}
