/** Everything that consumes. See "Consumers that commit offsets" in docs/architecture.md. */
import { LIMITS } from "../../../../common/model/limits.js";
import type { FrontContext, Handler, Service } from "../service.js";
import { REQUEST } from "../wire/codes.js";
import { ClientLists } from "./client-lists.js";
import { Clients } from "./clients.js";
import { Allowance, type ConsumerContext } from "./context.js";
import { HeldRequests } from "./held-requests.js";
import { Locks } from "./locks.js";
import { Membership } from "./membership.js";
import { OffsetRequests } from "./offsets.js";
import { Pops } from "./pops.js";
import { Pulls } from "./pulls.js";
import { SendBacks } from "./send-backs.js";

export function consumerService(front: FrontContext): Service {
  const context: ConsumerContext = {
    ...front,
    lists: new ClientLists(front),
    members: new Allowance(2 * LIMITS.offsetMembers, "consumers and subscriptions"),
    entries: new Allowance(LIMITS.offsetEntries, "queue positions and unsettled leases"),
  };
  const clients = new Clients(context);
  const held = new HeldRequests();
  const membership = new Membership(context, clients);
  const pulls = new Pulls(context, clients);
  const offsets = new OffsetRequests(context, clients);
  const sendBacks = new SendBacks(context, clients);
  const locks = new Locks(context, clients);
  const pops = new Pops(context, clients);
  const pull: Handler = (request) => held.run(() => pulls.pull(request));
  return {
    handlers: {
      [REQUEST.pull]: pull,
      [REQUEST.litePull]: pull,
      [REQUEST.queryCommittedOffset]: (request) => offsets.committed(request),
      [REQUEST.commitOffset]: (request) => offsets.commit(request),
      [REQUEST.searchOffsetByTime]: (request) => offsets.offsetAtTime(request),
      [REQUEST.maxOffset]: (request) => offsets.end(request),
      [REQUEST.minOffset]: (request) => offsets.earliest(request),
      [REQUEST.earliestStoreTime]: (request) => offsets.oldestTime(request),
      [REQUEST.sendBack]: (request) => sendBacks.sendBack(request),
      [REQUEST.consumerList]: (request) => membership.consumerList(request),
      [REQUEST.checkFilter]: (request) => membership.checkFilter(request),
      [REQUEST.lockQueues]: (request) => locks.change(request, false),
      [REQUEST.unlockQueues]: (request) => locks.change(request, true),
      [REQUEST.queryAssignment]: (request) => pops.assignment(request),
      [REQUEST.pop]: (request) => held.run(() => pops.pop(request)),
      [REQUEST.ack]: (request) => pops.ack(request),
      [REQUEST.changeInvisibleTime]: (request) => pops.changeInvisibleTime(request),
    },
    heartbeat: (request, clientId, data) => membership.heartbeat(request, clientId, data),
    async unregister(request): Promise<void> {
      if (request.fields.consumerGroup) await clients.unregister(request, request.fields.consumerGroup);
    },
    sendToRetryTopic: (request, group, message) => sendBacks.copy(request, group, message),
    close(): void {
      held.close();
      clients.close();
      context.lists.close();
    },
  };
}
