/** What one shard does for each method of the Offsets service. */
import {
  create,
  type DescMessage,
  type DescMethod,
  type Message,
  type MessageInitShape,
  type MessageShape,
} from "@bufbuild/protobuf";
import {
  type DescribeQueueRequest,
  type DescribeQueueResponseSchema,
  FetchResponseSchema,
  Offsets,
  ReadQueueResponseSchema,
} from "../../../../gen/gantry/peer/v1/offsets_pb.js";
import type { TopicState } from "../../state/topics.js";
import type { OpenGroup } from "../definitions.js";
import { ClientLists } from "./client-lists.js";
import { LockKeeper } from "./lock-keeper.js";
import { type OffsetDeps, OffsetDelivery } from "./offset-delivery.js";

const SWEEP_INTERVAL_MS = 1000;

type Methods = (typeof Offsets)["method"];
/** A request that names no group is about its topic as a whole. */
type Subject<Request> = Request extends { group: string } ? OpenGroup : Pick<OpenGroup, "topic">;
type Call<Method extends Pick<DescMethod, "input" | "output">> = (
  subject: Subject<MessageShape<Method["input"]>>,
  request: MessageShape<Method["input"]>,
) => MessageInitShape<Method["output"]> | Promise<MessageInitShape<Method["output"]>>;

export type OffsetCalls = <Output extends DescMessage>(
  method: DescMethod & { output: Output },
  subject: Pick<OpenGroup, "topic">,
  request: Message,
) => Promise<MessageShape<Output>>;

/** These hand out only committed messages, so their answers need not wait for the disk. */
export function isFetch(method: DescMethod): boolean {
  return method === Offsets.method.fetch || method === Offsets.method.readQueue;
}

async function describeQueue(
  { reader }: OffsetDeps,
  topic: TopicState,
  { queue, timeMs }: DescribeQueueRequest,
): Promise<MessageInitShape<typeof DescribeQueueResponseSchema>> {
  const { earliest, committedNext: end } = topic.queue(queue);
  const offsetAtTime = timeMs === undefined ? end : await reader.offsetAt(topic, queue, timeMs);
  const oldestMs = earliest < end ? await reader.timeAt(topic, queue, earliest) : Infinity;
  return { earliest, end, offsetAtTime, oldestStoredAtMs: oldestMs === Infinity ? 0 : oldestMs };
}

export function startOffsetCalls(deps: OffsetDeps): OffsetCalls {
  const delivery = new OffsetDelivery(deps);
  const locks = new LockKeeper(deps);
  const lists = new ClientLists(deps);
  const sweep = (): void => [delivery.cursors, locks, lists].forEach((part) => part.sweep());
  let isSweeping = false;
  const startSweeping = (): void => {
    if (!isSweeping) deps.background.repeat(SWEEP_INTERVAL_MS, () => Promise.resolve(sweep()));
    isSweeping = true;
  };
  if (deps.state.locks.size > 0) startSweeping();

  const calls: { readonly [Name in keyof Methods]: Call<Methods[Name]> } = {
    // A whole message needs no copy by `create`.
    fetch: async (open, request) => ({
      $typeName: FetchResponseSchema.typeName,
      fetched: await delivery.fetch(open, request),
    }),
    readQueue: async ({ topic }, request) => ({
      $typeName: ReadQueueResponseSchema.typeName,
      fetched: await delivery.readQueue(topic, request),
    }),
    describeQueue: ({ topic }, request) => describeQueue(deps, topic, request),
    commit: (open, request) => (delivery.commit(open, request), {}),
    getStart: (open, { queue }) => ({ offset: delivery.startOf(open, queue) }),
    sendBack: (open, request) => delivery.sendBack(open, request).then(() => ({})),
    lock: ({ topic }, request) => ({ queues: locks.lock(topic, request) }),
    announce: ({ topic }, request) => lists.announce(topic, request),
  };
  return async (method, subject, request) => {
    startSweeping();
    const response = await (calls[method.localName as keyof Methods] as Call<DescMethod>)(subject, request);
    return create<DescMessage>(method.output, response) as MessageShape<typeof method.output>;
  };
}
