/**
 * One Pull stream of many topics. It gives each of the stream's members a `Pull` of its own, so that a shard which is
 * away holds up no other's acknowledgements.
 */
import { create } from "@bufbuild/protobuf";
import { type PullResponse, PullResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import type { Group } from "../../../gen/gantry/v1/group_pb.js";
import { errorFromProto } from "../../common/model/encoding/error-proto.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { parseLease } from "../../common/model/ids.js";
import type { Channel } from "../../common/rpc/client/channel.js";
import type { Subscription } from "../connection/shard-streams.js";
import { splitPullResponse } from "../messages/pull-response.js";
import { Pull, type PullListener } from "./pull.js";

export interface TopicsListener extends PullListener {
  /** The stream has joined the topics that there were at its start. `atMs` is the broker's time then. */
  started(atMs: number): void;
  report(error: Error): void;
}

interface JoinedTopic {
  group: Group;
  readonly handles: Set<string>;
}

export class TopicsPull implements Subscription {
  private readonly topics: Map<string, JoinedTopic> = new Map();
  /** By member handle. */
  private readonly pulls: Map<string, Pull> = new Map();

  constructor(
    private readonly channel: Channel,
    readonly request: Buffer,
    private readonly listener: TopicsListener,
  ) {}

  message(bytes: Buffer): void {
    if (bytes.length === 0) for (const pull of this.pulls.values()) pull.message(bytes);
    const { member, slices, topic, rest } = splitPullResponse(bytes);
    if (rest && topic === "") this.listener.started(Number(rest.joinedAtMs));
    else if (rest) this.takeNotices(topic, rest);
    if (slices.length > 0) this.pulls.get(member)?.takeRuns(member, slices);
  }

  end(error: GantryError): void {
    for (const topic of this.topics.values()) this.keepMembers(topic, [], error);
  }

  private takeNotices(name: string, { group, members, withdrawn, recall, shardError, topicError }: PullResponse): void {
    if (group && !this.topics.has(name)) this.topics.set(name, { group, handles: new Set() });
    const topic = this.topics.get(name);
    const cause = topicError ?? shardError;
    const error = cause && aboutTopic(name, errorFromProto(cause));
    if (error && error.code !== "TOPIC_NOT_FOUND") this.listener.report(error);
    if (topicError) this.topics.delete(name);
    if (!topic) return;
    if (group) topic.group = group;
    if (error || members.length > 0) this.keepMembers(topic, members, error);
    for (const handle of members) if (!topic.handles.has(handle)) this.addMember(topic, handle);
    for (const handle of topic.handles) {
      const own = withdrawn.filter(({ first }) => parseLease(first)?.member === handle);
      this.pulls.get(handle)!.takeNotices(create(PullResponseSchema, { group, withdrawn: own }));
    }
    if (recall) this.listener.leases.recall(performance.now(), name);
  }

  private addMember({ group, handles }: JoinedTopic, handle: string): void {
    const pull = new Pull(this.channel, this.request, this.listener, { topic: group.topic, group: group.name });
    handles.add(handle);
    this.pulls.set(handle, pull);
    pull.takeNotices(create(PullResponseSchema, { group, members: [handle] }));
  }

  private keepMembers({ handles }: JoinedTopic, kept: readonly string[], error: GantryError | undefined): void {
    for (const handle of handles) {
      if (kept.includes(handle)) continue;
      this.pulls.get(handle)!.end(error);
      this.pulls.delete(handle);
      handles.delete(handle);
    }
  }
}

function aboutTopic(topic: string, { code, reason, hint, retryable }: GantryError): GantryError {
  return new GantryError(code, `In topic ${quote(topic)}: ${reason}`, { hint, retryable });
}
