import { create } from "@bufbuild/protobuf";
import {
  Replication,
  ReplicationSchema,
  Routing,
  RoutingSchema,
  type Topic,
  TopicSchema,
} from "../../../../gen/gantry/v1/topic_pb.js";
import { quote } from "../../../common/model/errors.js";
import { DEFAULTS, LIMITS } from "../../../common/model/limits.js";
import { checkName } from "../../../common/model/names.js";
import { checkEnum, checkRange, enumWord, invalid } from "../checks.js";
import { describeDifferences, differ, type Difference } from "./differences.js";

/** Checks the settings that a request gives. */
export function checkTopic(asked: Topic = create(TopicSchema)): Topic {
  checkName("topic", asked.name);
  checkRange("queues", asked.queues, 1, LIMITS.queuesPerTopic);
  checkEnum("routing", RoutingSchema, asked.routing);
  checkEnum("replication", ReplicationSchema, asked.replication);
  if (asked.broker !== "") checkName("broker", asked.broker);
  checkRange("retention_ms", asked.retentionMs);
  checkRange("max_age_ms", asked.maxAgeMs);
  checkRange("max_bytes", asked.maxBytes);
  checkRange("idempotency_window_ms", asked.idempotencyWindowMs);
  return asked;
}

function overlay(base: Topic, asked: Topic): Topic {
  return {
    ...base,
    queues: asked.queues ?? base.queues,
    replication: asked.replication || base.replication,
    retentionMs: asked.retentionMs ?? base.retentionMs,
    maxAgeMs: asked.maxAgeMs ?? base.maxAgeMs,
    maxBytes: asked.maxBytes ?? base.maxBytes,
    idempotencyWindowMs: asked.idempotencyWindowMs ?? base.idempotencyWindowMs,
  };
}

/** The settings of a new topic, with every default filled in. `onlyBroker` is the default for single routing. */
export function newTopic(asked: Topic, onlyBroker: string = ""): Topic {
  const single = asked.routing === Routing.SINGLE;
  if (asked.broker !== "" && !single) {
    throw invalid(
      "broker",
      "only a topic with single routing has one",
      "Set routing to single, or leave the broker out.",
    );
  }
  const defaults = create(TopicSchema, {
    name: asked.name,
    queues: DEFAULTS.queues,
    routing: asked.routing || Routing.CLUSTER,
    broker: single ? asked.broker || onlyBroker : "",
    replication: Replication.SYNC,
    retentionMs: BigInt(DEFAULTS.retentionMs),
    maxAgeMs: 0n,
    maxBytes: 0n,
    idempotencyWindowMs: BigInt(DEFAULTS.idempotencyWindowMs),
  });
  return overlay(defaults, asked);
}

function fixedDifferences(existing: Topic, asked: Topic): Difference[] {
  return [
    ...differ("routing", existing.routing, asked.routing || undefined, (value: Routing) =>
      enumWord(RoutingSchema, value),
    ),
    ...differ("broker", existing.broker, asked.broker || undefined, (name: string) => (name ? quote(name) : "none")),
  ];
}

export function topicDifferences(existing: Topic, asked: Topic): Difference[] {
  const replicationWord = (value: Replication): string => enumWord(ReplicationSchema, value);
  return [
    ...differ("queues", existing.queues, asked.queues),
    ...fixedDifferences(existing, asked),
    ...differ("replication", existing.replication, asked.replication || undefined, replicationWord),
    ...differ("retention_ms", existing.retentionMs, asked.retentionMs),
    ...differ("max_age_ms", existing.maxAgeMs, asked.maxAgeMs),
    ...differ("max_bytes", existing.maxBytes, asked.maxBytes),
    ...differ("idempotency_window_ms", existing.idempotencyWindowMs, asked.idempotencyWindowMs),
  ];
}

export function updatedTopic(existing: Topic, asked: Topic): Topic {
  const fixed = fixedDifferences(existing, asked);
  if (fixed.length > 0) {
    throw invalid(fixed[0]!.field, `it is fixed at creation (${describeDifferences(fixed)})`, "Create another topic.");
  }
  if (asked.queues !== undefined && asked.queues < existing.queues!) {
    const problem = `the topic has ${existing.queues}, and the number can only grow`;
    throw invalid("queues", problem, "For fewer queues, create another topic.");
  }
  return overlay(existing, asked);
}
