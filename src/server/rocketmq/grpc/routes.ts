import { create, type MessageInitShape } from "@bufbuild/protobuf";
import {
  Code,
  type MessageQueueSchema,
  MessageType,
  Permission,
  type QueryRouteRequest,
} from "../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { GetRouteRequestSchema } from "../../../../gen/gantry/v1/name_server_pb.js";
import type { Api } from "../../api/api.js";
import type { GatewayCaller } from "./session/caller.js";
import { Refusal } from "./status.js";

const ACCEPTED_TYPES = [
  MessageType.NORMAL,
  MessageType.FIFO,
  MessageType.DELAY,
  MessageType.TRANSACTION,
  MessageType.PRIORITY,
];

/**
 * Every topic looks like one queue on one broker, at the addresses that the client dialled. Gantry picks the real
 * queue, so languages that hash differently still agree, and no failover changes a route.
 */
export async function onlyQueue(
  api: Api,
  caller: GatewayCaller,
  { topic, endpoints }: Pick<QueryRouteRequest, "topic" | "endpoints">,
): Promise<MessageInitShape<typeof MessageQueueSchema>> {
  await api.cluster.getRoute(
    caller.principal,
    create(GetRouteRequestSchema, { topic: caller.topicOf(topic), create: true }),
  );
  if (!endpoints?.addresses.length) {
    throw new Refusal(Code.ILLEGAL_ACCESS_POINT, "The request does not name the endpoints that the client dialled.");
  }
  const broker = { name: "gantry", id: 0, endpoints };
  return { topic, id: 0, permission: Permission.READ_WRITE, broker, acceptMessageTypes: ACCEPTED_TYPES };
}
