/** The rules of a topic's settings that topic.proto cannot declare, because they tie two settings together. */
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { NameServer } from "../../../cluster/nameserver/name-server.js";
import { create } from "@bufbuild/protobuf";
import { Routing, type Topic, TopicSchema } from "../../../../gen/gantry/v1/topic_pb.js";
import { checkName } from "../../../common/model/names.js";
import { TOPIC_SETTINGS } from "../../../common/model/settings.js";
import { invalidField } from "../checks.js";
import { checkSettings, type Difference, mergeSettings, settingDifferences, whyNotAllowed } from "./setting-rules.js";

/** Checks the settings that a request gives. */
export function checkTopic(asked: Topic = create(TopicSchema)): Topic {
  checkName("topic", asked.name);
  checkSettings(TOPIC_SETTINGS, asked);
  if (asked.broker !== "") checkName("broker", asked.broker);
  return asked;
}

/** The settings of a new topic, with every default filled in. `onlyBroker` is the default for single routing. */
export function newTopic(asked: Topic, onlyBroker: string = ""): Topic {
  const single = asked.routing === Routing.SINGLE;
  if (asked.broker !== "" && !single) {
    const hint = "Set routing to single, or leave the broker out.";
    throw invalidField("broker", "only a topic with single routing has one", hint);
  }
  const base = create(TopicSchema, { name: asked.name, broker: single ? onlyBroker : "" });
  return mergeSettings(TOPIC_SETTINGS, base, asked);
}

export function topicDifferences(existing: Topic, asked: Topic): Difference[] {
  return settingDifferences(TOPIC_SETTINGS, existing, asked);
}

export function updatedTopic(existing: Topic, asked: Topic): Topic {
  const refused = topicDifferences(existing, asked).find(({ isAllowed }: Difference): boolean => !isAllowed);
  if (!refused) return mergeSettings(TOPIC_SETTINGS, existing, asked);
  const hint = refused.field === "queues" ? "For fewer queues, create another topic." : "Create another topic.";
  throw invalidField(refused.field, whyNotAllowed("topic", refused), hint);
}

/** A topic with single routing moves with its shard, so its stored broker may be out of date. */
export function currentSettings(
  directory: Pick<NameServer, "shard">,
  { settings, queueShards }: TopicDefinition,
): Topic {
  const shard = settings!.routing === Routing.SINGLE ? directory.shard(queueShards[0]!) : undefined;
  return shard ? { ...settings!, broker: shard.leader } : settings!;
}
