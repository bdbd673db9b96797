/** RocketMQ 5's gRPC service, as a front on the operations. docs/rocketmq.md says what clients see. */
import {
  Code,
  MessagingService,
  SendMessageRequestSchema,
  type Status,
} from "../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { ANONYMOUS } from "../../api/access/access.js";
import { Admission } from "../../../common/rpc/server/limits/admission.js";
import { connectionLimits } from "../../../common/rpc/server/limits/connections.js";
import { decodeRequest, RpcServer } from "../../../common/rpc/server/rpc-server.js";
import type { CallInfo } from "../../../common/rpc/server/server-stream.js";
import { implement } from "../../../common/rpc/server/service.js";
import { type GatewayCaller, identify, callerKindOf } from "./session/caller.js";
import { OPTIONAL_TLS } from "../optional-tls.js";
import type { PortOptions } from "../port-options.js";
import { Warnings } from "../warnings.js";
import { noticingClassicClients } from "./wrong-port.js";
import { ProducerCalls } from "./producer/producers.js";
import { encodeSendResponse } from "./producer/send-response.js";
import { Receiver } from "./consumer/receiver.js";
import { onlyQueue } from "./routes.js";
import { Sessions } from "./session/sessions.js";
import { acknowledge, changeInvisibleTime, giveUp } from "./consumer/settlements.js";
import { OK, Refusal, statusOfCaught, toStatus } from "./status.js";
import { serveTelemetry } from "./session/telemetry.js";

const notImplemented = (text: string): Status => toStatus(new Refusal(Code.NOT_IMPLEMENTED, text));
const NO_OFFSETS = notImplemented(
  "Gantry has no pull consumer. Use a simple or push consumer, and move a group with: gantry group seek",
);
const NO_LITE_TOPICS = notImplemented("Gantry has no lite topics. Use message groups, or a topic for each.");

/** Serves until the function that it returns is called. */
export function serveGateway(options: PortOptions): () => Promise<void> {
  const { listener, api, access, namespaces, tls, clock, logger } = options;
  const callerOf = (call: CallInfo): GatewayCaller => {
    const caller = identify(access, namespaces, call);
    if (access.enforced && caller.principal === ANONYMOUS)
      access.unsecured?.note(caller.peer, "credential", "rocketmq");
    return caller;
  };
  let closed = false;
  const sessions = new Sessions(api.producer, clock);
  const producers = new ProducerCalls({
    producer: api.producer,
    quotas: api.quotas,
    sessions,
    clock,
    logger,
    closed: (): boolean => closed,
  });
  const receiver = new Receiver({ polls: api.polls, sessions, clock, logger });

  const unary =
    <Request, Response extends object>(
      run: (caller: GatewayCaller, request: Request) => Response | Promise<Response>,
    ) =>
    async (request: Request, call: CallInfo): Promise<{ status: Status }> => {
      try {
        return { status: OK, ...(await run(callerOf(call), request)) };
      } catch (caught) {
        return { status: statusOfCaught(caught, logger) };
      }
    };

  const service = implement(MessagingService, {
    queryRoute: unary(async (caller, request) => ({
      messageQueues: [await onlyQueue(api, caller, request)],
    })),
    queryAssignment: unary(async (caller, request) => ({
      assignments: [{ messageQueue: await onlyQueue(api, caller, request) }],
    })),
    telemetry: (stream) => serveTelemetry(stream, callerOf, access, sessions, logger),
    heartbeat: unary((caller) => {
      sessions.find(caller);
      return {};
    }),
    notifyClientTermination: unary((caller) => {
      sessions.find(caller)?.depart("stopped");
      return {};
    }),
    sendMessage: {
      async raw(encoded, call): Promise<Buffer> {
        const request = decodeRequest(SendMessageRequestSchema, encoded);
        try {
          return await producers.send(callerOf(call), request);
        } catch (caught) {
          return encodeSendResponse(statusOfCaught(caught, logger));
        }
      },
    },
    endTransaction: unary((caller, request) => producers.endTransaction(caller, request)),
    recallMessage: unary((caller, request) => producers.recall(caller, request)),
    async receiveMessage(request, stream): Promise<void> {
      try {
        stream.endWith(await receiver.receive(callerOf(stream), request, stream));
      } catch (caught) {
        stream.endWith([{ content: { case: "status", value: statusOfCaught(caught, logger) } }]);
      }
    },
    ackMessage: unary(({ principal }, request) => acknowledge(api, principal, request, logger)),
    changeInvisibleDuration: unary((caller, request) => changeInvisibleTime(api, caller, request)),
    forwardMessageToDeadLetterQueue: unary(({ principal }, request) => giveUp(api, principal, request)),
    pullMessage: (_, stream) => stream.endWith([{ content: { case: "status", value: NO_OFFSETS } }]),
    getOffset: () => ({ status: NO_OFFSETS }),
    queryOffset: () => ({ status: NO_OFFSETS }),
    updateOffset: () => ({ status: NO_OFFSETS }),
    syncLiteSubscription: () => ({ status: NO_LITE_TOPICS }),
  });

  const admission = new Admission((_, call: CallInfo) => callerKindOf(access, call), connectionLimits("rocketmq"));
  const terminator = noticingClassicClients(tls ?? OPTIONAL_TLS, new Warnings(logger, clock));
  const server = new RpcServer(listener, [{ ...service, unlisted: true }], logger, terminator, admission);
  return async (): Promise<void> => {
    closed = true;
    await server.close();
    sessions.close();
  };
}
