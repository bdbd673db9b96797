/** Turns the names in a request into definitions. */
import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { TopicSchema } from "../../../gen/gantry/v1/topic_pb.js";
import { GantryError, quote } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import { checkName, groupNotFound, topicNotFound } from "../../common/model/names.js";
import type { GroupRef } from "../../common/model/shard-api.js";
import type { NameServer } from "../../cluster/nameserver/name-server.js";
import type { AccessRules, Principal } from "./access/access.js";
import type { Audit } from "./access/audit.js";
import { newTopic } from "./admin/topic-settings.js";

type Names = Pick<NameServer, "topic" | "group" | "createTopic">;

export class Resolver {
  /** Topics that are being created. */
  private readonly pending: Map<string, Promise<TopicDefinition>> = new Map();

  constructor(
    private readonly names: Names,
    private readonly access: AccessRules,
    private readonly autoCreateTopics: boolean,
    private readonly logger: Logger,
    readonly audit: Pick<Audit, "logFirstUse">,
  ) {}

  topic(name: string): TopicDefinition {
    const topic = this.names.topic(name);
    if (topic) return topic;
    checkName("topic", name);
    throw topicNotFound(name);
  }

  group(topicName: string, name: string): GroupRef {
    checkName("group", name);
    const topic = this.topic(topicName);
    const group = this.names.group(topic.id, name);
    if (group) return { topic, group };
    throw groupNotFound(topicName, name);
  }

  /**
   * Creates the topic if it is new, the server allows that, and the principal may. Callers that come while it is being
   * created all get the same promise, and so go on in the order in which they came.
   */
  topicForUse(principal: Principal, name: string): TopicDefinition | Promise<TopicDefinition> {
    const known = this.pending.get(name) ?? this.names.topic(name);
    if (known) return known;
    if (!this.autoCreateTopics) return this.topic(name);
    checkName("topic", name);
    if (this.access.allows(principal, "admin", { topic: name }))
      return this.keepPending(name, this.create(principal, name));
    const reason = `Topic ${quote(name)} does not exist, and principal ${quote(principal.name)} may not create it.`;
    throw new GantryError("PERMISSION_DENIED", reason, {
      hint: `An administrator can, with: gantry topic create ${name}`,
    });
  }

  private keepPending(name: string, topic: Promise<TopicDefinition>): Promise<TopicDefinition> {
    const forget = (): void => {
      if (this.pending.get(name) === topic) this.pending.delete(name);
    };
    this.pending.set(name, topic);
    topic.then(forget, forget);
    return topic;
  }

  private async create(principal: Principal, name: string): Promise<TopicDefinition> {
    const { topic, created } = await this.names.createTopic(newTopic(create(TopicSchema, { name })));
    if (created) {
      this.audit.logFirstUse(Admin.method.createTopic, principal, { topic: { name } });
      this.logger.info(
        { topic: name, queues: topic.keyQueues, principal: principal.name },
        "Created a topic on its first use",
      );
    }
    return topic;
  }
}
