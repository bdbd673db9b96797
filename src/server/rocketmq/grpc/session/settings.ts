import type { MessageInitShape } from "@bufbuild/protobuf";
import {
  ClientType,
  Code,
  Language,
  type Settings,
  type SettingsSchema,
} from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { LIMITS } from "../../../../common/model/limits.js";
import { ROCKETMQ_ATTEMPTS } from "../../groups.js";
import { Refusal } from "../status.js";
import { fromMs } from "../time.js";

type Answer = MessageInitShape<typeof SettingsSchema>;
type Backoff = NonNullable<Answer["backoffPolicy"]>;

const SEND_ATTEMPTS = 3;
const PUSH_BATCH_MESSAGES = 32;
/** A push consumer's shutdown waits for its open poll. */
const PUSH_POLL_MS = 5000;

function exponential(maxAttempts: number, initialMs: number, maxMs: number): Backoff {
  const value = { initial: fromMs(initialMs), max: fromMs(maxMs), multiplier: 2 };
  return { maxAttempts, strategy: { case: "exponentialBackoff", value } };
}

/** The group's own schedule decides every retry. Clients still require a policy, in a form that they know. */
function consumerBackoff(language: Language | undefined): Backoff {
  if (language === Language.NODE_JS) return exponential(ROCKETMQ_ATTEMPTS, 1000, 1000);
  return { maxAttempts: ROCKETMQ_ATTEMPTS, strategy: { case: "customizedBackoff", value: { next: [fromMs(1000)] } } };
}

/** The client's own settings, with those that the server decides. */
export function answerSettings(settings: Settings): Answer {
  const { clientType, accessPoint, requestTimeout, pubSub, userAgent, backoffPolicy } = settings;
  const own = { clientType, accessPoint, requestTimeout, metric: { on: false } };
  if (pubSub.case === "publishing") {
    const value = { topics: pubSub.value.topics, maxBodySize: LIMITS.bodyBytes, validateMessageType: true };
    const attempts = backoffPolicy?.maxAttempts || SEND_ATTEMPTS;
    return { ...own, backoffPolicy: exponential(attempts, 10, 1000), pubSub: { case: "publishing", value } };
  }
  if (pubSub.case === "subscription" && clientType === ClientType.SIMPLE_CONSUMER) return { ...own, pubSub };
  if (pubSub.case === "subscription" && clientType === ClientType.PUSH_CONSUMER) {
    const { group, subscriptions } = pubSub.value;
    // The broker keeps the order, by leasing one message of a sequence at a time. A client told to keep it would work
    // through unrelated sequences one by one, and retry where no operator can see it.
    const polling = { fifo: false, receiveBatchSize: PUSH_BATCH_MESSAGES, longPollingTimeout: fromMs(PUSH_POLL_MS) };
    const value = { group, subscriptions, ...polling };
    return { ...own, backoffPolicy: consumerBackoff(userAgent?.language), pubSub: { case: "subscription", value } };
  }
  const supported = "Gantry serves producers, simple consumers and push consumers";
  throw new Refusal(Code.UNSUPPORTED, `${supported}. It has no lite topics and no pull consumer.`);
}
