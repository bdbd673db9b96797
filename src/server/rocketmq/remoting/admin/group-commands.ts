import { create, type MessageInitShape } from "@bufbuild/protobuf";
import {
  DeleteGroupRequestSchema,
  DescribeGroupRequestSchema,
  type QueueMove,
  SeekGroupRequestSchema,
  UpdateGroupRequestSchema,
} from "../../../../../gen/gantry/v1/admin_pb.js";
import type { Group, GroupStatus } from "../../../../../gen/gantry/v1/group_pb.js";
import { Edge, type PositionSchema } from "../../../../../gen/gantry/v1/message_pb.js";
import { quote } from "../../../../common/model/errors.js";
import { invalidField } from "../../../api/checks.js";
import { DEFAULT_RETRIES } from "../consumer/retry-limit.js";
import { Rejection } from "../errors.js";
import type { Request } from "../request.js";
import type { Answer, FrontContext } from "../service.js";
import { RESPONSE } from "../wire/codes.js";
import { jsonAnswer, offsetTableAnswer } from "./bodies.js";
import { clampTime, type Lookups, type Place } from "./lookups.js";
import { groupsNamed, visibleGroups } from "./visible.js";

/** mqadmin prints this as HIGHER_VERSION. Gantry does not keep a member's version. */
const UNKNOWN_VERSION = 2 ** 31 - 1;

interface Progress extends Place {
  readonly nextOffset: number;
  readonly inFlight: number;
}

/**
 * As in RocketMQ, a message that waits for a retry is behind the group's offset, and no part of its backlog. Of the
 * members of a broadcast group, the slowest counts.
 */
function progressOf(topic: string, { queues }: GroupStatus): Progress[] {
  const byQueue = new Map<number, Progress>();
  for (const { queue, nextOffset, ready, blocked, inFlight, offset: unsettled } of queues) {
    const offset = Math.max(Number(unsettled), Number(nextOffset - ready - blocked - inFlight));
    if (offset > (byQueue.get(queue)?.offset ?? Infinity)) continue;
    byQueue.set(queue, { topic, queue, offset, nextOffset: Number(nextOffset), inFlight: Number(inFlight) });
  }
  return [...byQueue.values()];
}

/** A time or an offset of -1 stands for none. */
function targetOf(request: Request, queue: number): MessageInitShape<typeof PositionSchema> {
  const [offset, timeMs] = [request.integer("offset", -1), request.integer("timestamp")];
  if (queue >= 0 && offset >= 0) return { place: { case: "offsets", value: { queues: { [queue]: BigInt(offset) } } } };
  return { place: timeMs < 0 ? { case: "edge", value: Edge.LATEST } : { case: "timeMs", value: clampTime(timeMs) } };
}

/** Answers mqadmin's requests about groups, through Gantry's own API and so with its rights and audit log. */
export class GroupCommands {
  constructor(
    private readonly context: FrontContext,
    private readonly lookups: Lookups,
  ) {}

  ofTopic(request: Request): Answer {
    const groups = visibleGroups(this.context, request, request.topicOf(request.text("topic")));
    return jsonAnswer({ groupList: groups.map(({ name }) => request.clientNameOf(name)) });
  }

  /** The request names no topic, so it cannot create a group. The first consumer does, with RocketMQ's defaults. */
  async update(request: Request): Promise<Answer> {
    const { groupName, consumeEnable = true, retryMaxTimes: retries = DEFAULT_RETRIES } = request.json();
    if (typeof groupName !== "string") throw invalidField("groupName", "it is missing", "Name the group.");
    if (typeof retries !== "number" || !Number.isInteger(retries))
      throw invalidField("retryMaxTimes", "it is not a whole number", "Give one.");
    const settings = { paused: consumeEnable === false, maxAttempts: retries + 1 };
    const groups = groupsNamed(this.context, request, groupName);
    if (groups.length === 0 && (settings.paused || retries !== DEFAULT_RETRIES)) {
      const text = `Group ${quote(groupName)} is on no topic yet, so Gantry cannot keep its settings.`;
      throw new Rejection(RESPONSE.noSuchGroup, `${text} Start a consumer first, or run: gantry group create`);
    }
    for (const { topic, name } of groups) {
      const asked = create(UpdateGroupRequestSchema, { group: { topic, name, ...settings } });
      await this.context.api.admin.updateGroup(request.principal, asked);
    }
    return {};
  }

  async delete(request: Request): Promise<Answer> {
    const name = request.text("groupName");
    const groups = groupsNamed(this.context, request, name);
    if (groups.length === 0) {
      const text = `No topic that you may inspect has a group ${quote(name)}. To see them, run: gantry group list`;
      throw new Rejection(RESPONSE.noSuchGroup, text);
    }
    for (const { topic, name: group } of groups)
      await this.context.api.admin.deleteGroup(request.principal, create(DeleteGroupRequestSchema, { topic, group }));
    return {};
  }

  async progress(request: Request): Promise<Answer> {
    const only = request.fields.topic && request.topicOf(request.fields.topic);
    const rows: Progress[] = [];
    for (const group of groupsNamed(this.context, request, request.text("consumerGroup"))) {
      if (!only || only === group.topic) rows.push(...progressOf(group.topic, await this.statusOf(request, group)));
    }
    const lastConsumed = rows.map((row: Progress): Place => ({ ...row, offset: row.offset - 1 }));
    const times = await this.lookups.storeTimes(request.principal, lastConsumed);
    return offsetTableAnswer(
      rows.map(({ topic, queue, offset, nextOffset, inFlight }, index) => ({
        topic: request.clientNameOf(topic),
        queue,
        value: {
          brokerOffset: nextOffset,
          consumerOffset: offset,
          pullOffset: Math.min(offset + inFlight, nextOffset),
          lastTimestamp: times[index],
        },
      })),
    );
  }

  /** Only the members' names and the filters are known. The rest is there because mqadmin fails without it. */
  async members(request: Request): Promise<Answer> {
    const name = request.text("consumerGroup");
    const names = new Set<string>();
    const subscriptions = new Map<string, object>();
    for (const group of groupsNamed(this.context, request, name)) {
      for (const member of (await this.statusOf(request, group)).members)
        if (member.connected) names.add(member.name || member.id);
      const { tags = [], sql = "" } = group.filter ?? {};
      const topic = request.clientNameOf(group.topic);
      const expression = { subString: sql || tags.join(" || ") || "*", expressionType: sql ? "SQL92" : "TAG" };
      subscriptions.set(topic, { topic, tagsSet: tags, ...expression });
    }
    if (names.size === 0) return { code: RESPONSE.consumerOffline, remark: `Group ${quote(name)} has no members.` };
    const unknown = { clientAddr: "-", language: "OTHER", version: UNKNOWN_VERSION };
    return jsonAnswer({
      connectionSet: [...names].map((clientId) => ({ clientId, ...unknown })),
      subscriptionTable: Object.fromEntries(subscriptions),
      consumeType: "CONSUME_PASSIVELY",
      messageModel: "CLUSTERING",
    });
  }

  /** Running members learn of the seek from their next pulls. */
  async reset(request: Request): Promise<Answer> {
    const queue = request.integer("queueId", -1);
    const names = { topic: request.topicOf(request.text("topic")), group: request.groupOf(request.text("group")) };
    const seek = async (queues: number[], dryRun: boolean): Promise<QueueMove[]> => {
      const asked = create(SeekGroupRequestSchema, { ...names, to: targetOf(request, queue), queues, dryRun });
      return (await this.context.api.admin.seekGroup(request.principal, asked)).moves as QueueMove[];
    };
    let moves: QueueMove[];
    if (queue >= 0 || request.fields.isForce !== "false") moves = await seek(queue >= 0 ? [queue] : [], false);
    else {
      // Without force, a reset only goes back.
      const back = (await seek([], true)).filter((move) => move.toOffset < move.fromOffset).map((move) => move.queue);
      moves = back.length > 0 ? await seek(back, false) : [];
    }
    const topic = request.text("topic");
    return offsetTableAnswer(moves.map((move) => ({ topic, queue: move.queue, value: Number(move.toOffset) })));
  }

  private async statusOf({ principal }: Request, { topic, name }: Group): Promise<GroupStatus> {
    const asked = create(DescribeGroupRequestSchema, { topic, group: name });
    return (await this.context.api.admin.describeGroup(principal, asked)).status as GroupStatus;
  }
}
