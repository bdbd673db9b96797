/**
 * What one shard does for a method of Admin, or of a service between nodes. Its own request and response are
 * forwarded, so an entry here needs no code in `ShardApi` or in the forwarding protocol.
 */
import {
  create,
  type DescMessage,
  type DescMethod,
  type Message,
  type MessageInitShape,
  type MessageShape,
} from "@bufbuild/protobuf";
import type { Flow } from "../../../gen/gantry/peer/v1/flow_pb.js";
import type { KeyMoves } from "../../../gen/gantry/peer/v1/key_moves_pb.js";
import type { SuspectLocks } from "../../../gen/gantry/peer/v1/suspect_lock_pb.js";
import type { TopicCalls } from "../../../gen/gantry/peer/v1/topic_calls_pb.js";
import type { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { unknownShardCall } from "../../common/model/shard-api.js";
import type { Space } from "../log/log-store.js";
import type { OpenGroup } from "./definitions.js";
import type { GroupLimits } from "./delivery/flow/group-limits.js";
import { importProgress } from "./delivery/import-progress.js";
import type { Memberships } from "./delivery/memberships.js";
import { countDeadLetters } from "./failures/dead-letters.js";
import type { FailureSpill } from "./failures/failure-spill.js";
import type { OutboxRelay } from "./outbox/outbox-relay.js";
import type { Needs } from "./parts.js";
import { listBlockers } from "./queries/blockers.js";
import { unfinishedKeys } from "./queries/unfinished-keys.js";
import type { SpaceHolders } from "./retention/space-holders.js";
import type { Replies } from "./send/replies.js";
import type { Sender } from "./send/sender.js";
import type { TimerScheduler } from "./timers/scheduler.js";

type Parts = Needs<"state" | "journal" | "clock" | "reader" | "background" | "logger" | "counters"> & {
  readonly memberships: Memberships;
  readonly limits: GroupLimits;
  readonly spill: FailureSpill;
  readonly space: Space;
  readonly holders: SpaceHolders;
  readonly replies: Replies;
  readonly scheduler: Pick<TimerScheduler, "cancelByKey">;
  readonly sender: Pick<Sender, "moveKeys">;
  readonly relay: Pick<OutboxRelay, "waitFor">;
};

/** A request that names no group is about its topic as a whole. */
type Subject<Request> = Request extends { group: string } ? OpenGroup : Pick<OpenGroup, "topic">;

type AdminCall<Method extends Pick<DescMethod, "input" | "output">> = (
  parts: Parts,
  subject: Subject<MessageShape<Method["input"]>>,
  request: MessageShape<Method["input"]>,
) => MessageInitShape<Method["output"]> | Promise<MessageInitShape<Method["output"]>>;

type Methods = (typeof Admin)["method"] &
  (typeof KeyMoves)["method"] &
  (typeof SuspectLocks)["method"] &
  (typeof Flow)["method"] &
  (typeof TopicCalls)["method"];

const ADMIN_CALLS: { readonly [Name in keyof Methods]?: AdminCall<Methods[Name]> } = {
  async moveKeys({ sender }, { topic }) {
    await sender.moveKeys(topic);
    const last = topic.moves.at(-1);
    return { topic: topic.definition, stayingKeys: last?.staying.length, allStay: last?.allStay };
  },
  async listUnfinishedKeys({ state, sender, relay }, { topic, group }, { member, step }) {
    await sender.moveKeys(topic);
    const move = topic.moves[step];
    if (!move) return { any: true };
    const keys = unfinishedKeys(topic, group, member, move);
    // What a key's handlers emit in its new queue must not overtake what they have emitted here.
    const emitted = state.outbox.messagesByGroup.has(group.id) ? state.outbox.all() : [];
    return (await relay.waitFor(emitted.filter(({ groupId }) => groupId === group.id))) ? { any: true } : keys;
  },
  lockSuspects: ({ memberships }, open, request) =>
    memberships.suspectLockingOf(open, request.member)?.promise(request) ?? {},
  unlockSuspects({ memberships }, open, { member, shard }) {
    memberships.suspectLockingOf(open, member)?.endPromise(shard);
    return {};
  },
  reportUsage({ limits }, open, { usage }) {
    limits.limiterOf(open).report(usage!);
    return {};
  },
  grantPermit: ({ limits }, open, request) => limits.gateOf(open).spend(request),
  awaitReply: async ({ replies }, { topic }, request) => ({ reply: await replies.await(topic, request) }),
  storeReply: async ({ replies }, { topic }, request) => ({ duplicate: !(await replies.store(topic, request)) }),
  cancelByKey: ({ scheduler }, { topic }, request) => scheduler.cancelByKey(topic, request),
  listBlockers,
  countDeadLetters: (parts, { group }, { selection, pageToken }) =>
    countDeadLetters(parts, group, selection!, pageToken),
  importProgress: (parts, subject, request) => importProgress(parts, subject, request).then(() => ({})),
  deleteMember: ({ memberships }, { group }, { member }) => ({ deleted: memberships.deleteMember(group, member) }),
};

export async function runAdminCall<Output extends DescMessage>(
  parts: Parts,
  method: DescMethod & { output: Output },
  subject: Pick<OpenGroup, "topic">,
  request: Message,
): Promise<MessageShape<Output>> {
  const run = ADMIN_CALLS[method.localName as keyof Methods] as AdminCall<DescMethod> | undefined;
  if (!run) throw unknownShardCall(parts.state.shard);
  return create<Output>(method.output, (await run(parts, subject, request)) as MessageInitShape<Output>);
}
