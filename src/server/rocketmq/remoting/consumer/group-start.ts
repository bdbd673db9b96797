/**
 * Where a new group starts. In RocketMQ the client decides, for each queue that has no offset: it asks for the end or
 * for the offset at a time. Here the group has one start, which comes from the heartbeat or from those questions.
 */
import { create } from "@bufbuild/protobuf";
import { Edge, type Position, PositionSchema } from "../../../../../gen/gantry/v1/message_pb.js";
import type { Principal } from "../../../api/access/access.js";
import type { FrontContext } from "../service.js";

/** RocketMQ reads a topic from its start while that is still in memory, whatever the client says. Programs rely on it. */
const YOUNG = { ageMs: 3 * 24 * 3_600_000, bytes: 2 ** 30 };

export type StartKind = "first" | "last" | "time";

export function isYoung({ api, clock }: FrontContext, principal: Principal, topic: string): Promise<boolean> {
  return api.offsets.isYoung(principal, topic, clock.wallMs() - YOUNG.ageMs, YOUNG.bytes);
}

export class GroupStart {
  /** What the client has said. */
  kind: StartKind | undefined;
  /** The client has been told that the group has no offset, so its next question shows where it starts. */
  private isOpen: boolean = false;
  private timeMs: number | undefined;
  private end: { readonly queue: number; readonly offset: number } | undefined;

  /** Whether the start is known before the client has picked its offsets. */
  get isKnown(): boolean {
    return this.kind === "first" || this.kind === "last";
  }

  toldNoOffset(): void {
    this.isOpen = true;
  }

  /** Only the first question counts: it names no group, and a later one may be for another of the client's groups. */
  askedForTime(timeMs: number): void {
    if (this.isOpen) this.timeMs = timeMs;
    this.isOpen = false;
  }

  askedForEnd(queue: number, offset: number): void {
    if (this.isOpen) this.end ??= { queue, offset };
  }

  /** A seek asks for the queue's end too. A pull below that end shows that the client did not mean to start there. */
  pulled(queue: number, offset: number): void {
    if (this.end?.queue === queue && offset < this.end.offset) this.end = undefined;
  }

  /** If the client's start is unknown, the group starts at the earliest message, which skips nothing. */
  async position(context: FrontContext, principal: Principal, topic: string): Promise<Position> {
    const { kind, timeMs, end } = this;
    if (timeMs !== undefined && !this.isKnown)
      return create(PositionSchema, { place: { case: "timeMs", value: BigInt(timeMs) } });
    const wantsEnd = kind === "last" || (kind === undefined && end !== undefined);
    const isAtEnd = wantsEnd && context.directory.topic(topic) && !(await isYoung(context, principal, topic));
    return create(PositionSchema, { place: { case: "edge", value: isAtEnd ? Edge.LATEST : Edge.EARLIEST } });
  }
}
