/**
 * What a client asks of RocketMQ's name server. Every topic shows all its queues on one broker, at this port, which
 * forwards to the shards. So no failover changes a route.
 */
import { create } from "@bufbuild/protobuf";
import { GetRouteRequestSchema } from "../../../../gen/gantry/v1/name_server_pb.js";
import { Rejection } from "./errors.js";
import { BROKER_NAME, CLUSTER_NAME, DEAD_LETTER_PREFIX, groupOfRetryTopic, isReplyTopic } from "./names.js";
import type { Request } from "./request.js";
import type { Answer, FrontContext, Service } from "./service.js";
import { READ_AND_WRITE, REQUEST, RESPONSE } from "./wire/codes.js";
import { jsonBody } from "./wire/command.js";

/** A producer whose topic has no route borrows this one's, with fewer queues, which would misplace its keys. */
const FALLBACK_TOPIC = "TBW102";
const NO_FALLBACK = `Gantry has no ${FALLBACK_TOPIC}. Create topics with: gantry topic create`;

function brokerData({ peer }: Request): object {
  return { cluster: CLUSTER_NAME, brokerName: BROKER_NAME, brokerAddrs: { 0: peer.brokerAddress } };
}

async function queuesOf({ api }: FrontContext, request: Request, name: string): Promise<number> {
  if (name.startsWith(DEAD_LETTER_PREFIX)) {
    throw new Rejection(
      RESPONSE.noSuchTopic,
      "Dead letters are not a topic in Gantry. See them with: gantry dead-letter list",
    );
  }
  // Nothing is stored under these names. Tools ask for the cluster's route to find its brokers.
  if (groupOfRetryTopic(name) !== undefined || isReplyTopic(name) || name === CLUSTER_NAME) return 1;
  const wanted = create(GetRouteRequestSchema, { topic: request.topicOf(name), create: true });
  const { route } = await api.cluster.getRoute(request.principal, wanted);
  return route!.queueShards!.length;
}

async function route(context: FrontContext, request: Request): Promise<Answer> {
  const name = request.text("topic");
  // Every producer asks for it with each renewal of its routes, so this does not count as a failure.
  if (name === FALLBACK_TOPIC) return { code: RESPONSE.noSuchTopic, remark: NO_FALLBACK };
  const queues = await queuesOf(context, request, name);
  const queueData = {
    brokerName: BROKER_NAME,
    readQueueNums: queues,
    writeQueueNums: queues,
    perm: READ_AND_WRITE,
    topicSysFlag: 0,
  };
  return { body: jsonBody({ brokerDatas: [brokerData(request)], queueDatas: [queueData], filterServerTable: {} }) };
}

function clusterInfo(request: Request): Answer {
  const brokerAddrTable = { [BROKER_NAME]: brokerData(request) };
  return { body: jsonBody({ brokerAddrTable, clusterAddrTable: { [CLUSTER_NAME]: [BROKER_NAME] } }) };
}

export function nameServerService(context: FrontContext): Service {
  return { handlers: { [REQUEST.route]: (request) => route(context, request), [REQUEST.clusterInfo]: clusterInfo } };
}
