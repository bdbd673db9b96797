/**
 * Lookups, and what mqadmin's common commands ask for. Each goes through Gantry's own admin operations, so it has their
 * rights and their audit.
 */
import { create } from "@bufbuild/protobuf";
import { DiagnoseRequestSchema } from "../../../../../gen/gantry/v1/admin_pb.js";
import type { Request } from "../request.js";
import type { Answer, FrontContext, Service } from "../service.js";
import { REQUEST } from "../wire/codes.js";
import { jsonAnswer } from "./bodies.js";
import { GroupCommands } from "./group-commands.js";
import { Lookups } from "./lookups.js";
import { TopicCommands } from "./topic-commands.js";

/** `clusterList` prints "null" for the figures of thread pools unless they are there. */
const ABSENT_FIGURES = Object.fromEntries(
  ["send", "pull", "ack"]
    .flatMap((pool) => [`${pool}ThreadPoolQueueSize`, `${pool}ThreadPoolQueueHeadWaitTimeMills`])
    .concat("pageCacheLockTimeMills")
    .map((name) => [name, "-"]),
);

/** The rates are those of the whole cluster, which clients see as one broker. */
async function brokerStatus({ api }: FrontContext, request: Request): Promise<Answer> {
  const { totals } = await api.admin.diagnose(request.principal, create(DiagnoseRequestSchema, { pageSize: 1 }));
  const finished = String(totals?.finishedPerSecond ?? 0);
  const rates = { putTps: String(totals?.sentPerSecond ?? 0), getTransferredTps: finished, getTransferedTps: finished };
  return jsonAnswer({ table: { brokerVersionDesc: "Gantry", brokerActive: "true", ...rates, ...ABSENT_FIGURES } });
}

export function adminService(context: FrontContext): Service {
  const lookups = new Lookups(context);
  const topics = new TopicCommands(context, lookups);
  const groups = new GroupCommands(context, lookups);
  return {
    handlers: {
      [REQUEST.queryByKey]: (request) => lookups.byKey(request),
      [REQUEST.viewByOffsetId]: (request) => lookups.byOffsetId(request),
      [REQUEST.brokerStatus]: (request) => brokerStatus(context, request),
      [REQUEST.createTopic]: (request) => topics.create(request),
      [REQUEST.createTopics]: (request) => topics.createMany(request),
      [REQUEST.topicList]: (request) => topics.list(request),
      [REQUEST.topicOffsets]: (request) => topics.offsets(request),
      [REQUEST.topicSettings]: (request) => topics.settings(request),
      [REQUEST.deleteTopicOnBroker]: (request) => topics.delete(request),
      // mqadmin sends these after the one above, which has left nothing of the topic.
      [REQUEST.deleteNameServerValue]: () => ({}),
      [REQUEST.deleteTopicOnNameServer]: () => ({}),
      [REQUEST.groupsOfTopic]: (request) => groups.ofTopic(request),
      [REQUEST.createGroup]: (request) => groups.update(request),
      [REQUEST.deleteGroup]: (request) => groups.delete(request),
      [REQUEST.groupProgress]: (request) => groups.progress(request),
      [REQUEST.groupMembers]: (request) => groups.members(request),
      [REQUEST.resetOffsets]: (request) => groups.reset(request),
      // Here a client pops whenever it asks the broker for its queues, so there is no mode to set.
      [REQUEST.setConsumeMode]: () => ({}),
    },
  };
}
