/** What both ends of a forwarding stream agree on. */
import type { MessageInitShape } from "@bufbuild/protobuf";
import type {
  AnswerSchema,
  CallSchema,
  ForwardRequestSchema,
  ForwardResponseSchema,
} from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import { HEARTBEAT_TICKS } from "../../../common/model/cluster/cluster-timing.js";

export type RequestStep = MessageInitShape<typeof ForwardRequestSchema>["step"];
export type ResponseStep = MessageInitShape<typeof ForwardResponseSchema>["step"];
export type ForwardedOperation = NonNullable<MessageInitShape<typeof CallSchema>["operation"]>;
export type Result = NonNullable<MessageInitShape<typeof AnswerSchema>["result"]>;

/** How many topics' definitions a leader keeps for one stream. */
export const TOPIC_SLOTS = 256;

/** The cost of the items that a leader may send before it hears that they were taken. The last may overshoot. */
export const READ_WINDOW_BYTES: number = 2 * 1024 * 1024;
/** Small, since a check-back counts as asked once it has left the shard. */
export const CHECK_WINDOW_BYTES: number = 16 * 1024;

/** Added to the size of each item, so that many tiny items also reach the bound. */
const ITEM_OVERHEAD_BYTES = 256;

export function itemCost(item: Uint8Array): number {
  return item.length + ITEM_OVERHEAD_BYTES;
}

/** Counts the ticks since one end of a stream last sent, and since it last heard from the other end. */
export class StreamHeartbeat {
  ticksSinceHeard: number = 0;
  private ticksSinceSent: number = 0;

  heard(): void {
    this.ticksSinceHeard = 0;
  }

  sent(): void {
    this.ticksSinceSent = 0;
  }

  /** True when a heartbeat is due. */
  tick(): boolean {
    this.ticksSinceHeard++;
    return ++this.ticksSinceSent >= HEARTBEAT_TICKS;
  }
}
