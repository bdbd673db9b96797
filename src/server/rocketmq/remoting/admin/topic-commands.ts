import { create } from "@bufbuild/protobuf";
import {
  CreateTopicRequestSchema,
  DeleteTopicRequestSchema,
  DescribeTopicRequestSchema,
  UpdateTopicRequestSchema,
} from "../../../../../gen/gantry/v1/admin_pb.js";
import type { QueueStatus } from "../../../../../gen/gantry/v1/topic_pb.js";
import { GantryError } from "../../../../common/model/errors.js";
import { invalidField } from "../../../api/checks.js";
import { Rejection } from "../errors.js";
import { DEAD_LETTER_PREFIX, RETRY_PREFIX } from "../names.js";
import type { Request } from "../request.js";
import type { Answer, FrontContext } from "../service.js";
import { READ_AND_WRITE, RESPONSE } from "../wire/codes.js";
import { jsonAnswer, offsetTableAnswer } from "./bodies.js";
import type { Lookups } from "./lookups.js";
import { visibleGroups, visibleTopics } from "./visible.js";

const TOPICS_AT_ONCE_MAX = 10_000;

/** Answers mqadmin's requests about topics, through Gantry's own API and so with its rights and audit log. */
export class TopicCommands {
  constructor(
    private readonly context: FrontContext,
    private readonly lookups: Lookups,
  ) {}

  async create(request: Request): Promise<Answer> {
    await this.createOrUpdate(request, request.text("topic"), request.fields);
    return {};
  }

  async createMany(request: Request): Promise<Answer> {
    const { topicConfigList: list } = request.json();
    if (!Array.isArray(list) || list.length > TOPICS_AT_ONCE_MAX) {
      throw invalidField(
        "topicConfigList",
        "it is not a list, or too long",
        `Give up to ${TOPICS_AT_ONCE_MAX} topics.`,
      );
    }
    for (const entry of list as (Record<string, unknown> | null)[]) {
      if (typeof entry?.topicName !== "string") throw invalidField("topicName", "it is missing", "Name each topic.");
      await this.createOrUpdate(request, entry.topicName, entry);
    }
    return {};
  }

  /** Tools find groups by their retry topics. */
  list(request: Request): Answer {
    const names = new Set<string>();
    for (const topic of visibleTopics(this.context, request)) {
      names.add(request.clientNameOf(topic));
      for (const { name } of visibleGroups(this.context, request, topic))
        names.add(RETRY_PREFIX + request.clientNameOf(name));
    }
    return jsonAnswer({ topicList: [...names] });
  }

  async offsets(request: Request): Promise<Answer> {
    const topic = request.topicOf(request.text("topic"));
    const queues = await this.queuesOf(request, topic);
    const places = queues.map(({ queue, nextOffset }) => ({ topic, queue, offset: Number(nextOffset) - 1 }));
    const times = await this.lookups.storeTimes(request.principal, places);
    return offsetTableAnswer(
      queues.map(({ queue, earliestOffset, nextOffset }, index) => ({
        topic: request.text("topic"),
        queue,
        value: { minOffset: Number(earliestOffset), maxOffset: Number(nextOffset), lastUpdateTimestamp: times[index] },
      })),
    );
  }

  async settings(request: Request): Promise<Answer> {
    const topicName = request.text("topic");
    const { length } = await this.queuesOf(request, request.topicOf(topicName));
    return jsonAnswer({ topicName, readQueueNums: length, writeQueueNums: length, perm: READ_AND_WRITE });
  }

  async delete(request: Request): Promise<Answer> {
    const name = request.text("topic");
    // Deleting a group also asks for these. They are parts of the group, and went with it.
    if (name.startsWith(RETRY_PREFIX) || name.startsWith(DEAD_LETTER_PREFIX)) return {};
    try {
      const topic = request.topicOf(name);
      await this.context.api.admin.deleteTopic(request.principal, create(DeleteTopicRequestSchema, { topic }));
    } catch (caught) {
      // mqadmin repeats the call for each broker that it knows.
      if (GantryError.from(caught).code !== "TOPIC_NOT_FOUND") throw caught;
    }
    return {};
  }

  private async queuesOf({ principal }: Request, topic: string): Promise<QueueStatus[]> {
    const asked = create(DescribeTopicRequestSchema, { topic });
    return (await this.context.api.admin.describeTopic(principal, asked)).status!.queues as QueueStatus[];
  }

  private async createOrUpdate(
    request: Request,
    name: string,
    given: Readonly<Record<string, unknown>>,
  ): Promise<void> {
    const numberOf = (value: unknown): number => (typeof value === "object" ? NaN : Number(value));
    const queues = numberOf(given.writeQueueNums);
    if (!Number.isSafeInteger(queues)) throw invalidField("writeQueueNums", "it is not a whole number", "Give one.");
    if (numberOf(given.readQueueNums) !== queues) {
      throw new Rejection(RESPONSE.notSupported, "Gantry reads every queue that it writes. Give -r and -w one value.");
    }
    if ((numberOf(given.perm ?? READ_AND_WRITE) & READ_AND_WRITE) !== READ_AND_WRITE) {
      const text = "Gantry has no read-only or write-only topics. Limit a principal with: gantry principal grant";
      throw new Rejection(RESPONSE.notSupported, text);
    }
    const { api, directory } = this.context;
    const topic = { name: request.topicOf(name), queues };
    if (directory.topic(topic.name))
      await api.admin.updateTopic(request.principal, create(UpdateTopicRequestSchema, { topic }));
    else await api.admin.createTopic(request.principal, create(CreateTopicRequestSchema, { topic }));
  }
}
