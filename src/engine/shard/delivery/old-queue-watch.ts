/** Asks the shards of a rebalanced topic's old queues what a subscription has yet to finish there, until that is nothing. */
import { create } from "@bufbuild/protobuf";
import { KeyMoves, ListUnfinishedKeysRequestSchema } from "../../../../gen/gantry/peer/v1/key_moves_pb.js";
import { Order } from "../../../../gen/gantry/v1/group_pb.js";
import type { FindShard } from "../../../common/model/shard-api.js";
import type { Subscription } from "../../state/groups/groups.js";
import type { TopicState } from "../../state/topics.js";
import type { Needs } from "../parts.js";
import { type Awaited, awaitsSome, type MovedKeys } from "./dispatch/moved-keys.js";

const PAUSE_MS_MIN = 20;
const PAUSE_MS_MAX = 1000;

export class OldQueueWatch {
  /** The steps that are being asked about. */
  private readonly watched: Set<number> = new Set();
  private isClosed: boolean = false;

  constructor(
    private readonly deps: Needs<"background" | "logger"> & { findShard?: FindShard | undefined },
    private readonly topic: TopicState,
    private readonly subscription: Subscription,
    private readonly moved: MovedKeys,
    private readonly learnt: () => void,
  ) {}

  /** Starts to ask about each step that has brought keys here, and still holds some up. */
  review(): void {
    const { definition, ownQueues } = this.topic;
    if (this.subscription.group.settings.order === Order.NONE) return;
    for (const [step, { from, to }] of definition.keySteps.entries()) {
      if (this.watched.has(step) || !awaitsSome(this.moved.ofStep(step))) continue;
      if (!ownQueues.some((queue) => queue >= from && queue < to)) continue;
      this.watched.add(step);
      this.poll(step, PAUSE_MS_MIN);
    }
  }

  close(): void {
    this.isClosed = true;
  }

  /** The call is no background task, because a shard that is stopping must not wait for another. */
  private poll(step: number, pauseMs: number): void {
    const { background, logger } = this.deps;
    const { seekVersion } = this.moved;
    const finish = (awaited: Awaited | undefined): void => {
      if (this.isClosed) return;
      if (awaited) this.moved.learn(step, seekVersion, awaited);
      if (awaited && awaited !== "any") this.learnt();
      if (!awaitsSome(this.moved.ofStep(step))) return void this.watched.delete(step);
      background.after(pauseMs, () => void (this.isClosed || this.poll(step, Math.min(2 * pauseMs, PAUSE_MS_MAX))));
    };
    void this.ask(step)
      .catch((err: unknown) => void logger.debug({ topic: this.topic.name, err }, "A shard did not list its keys"))
      .then((awaited) => background.run(() => finish(awaited)));
  }

  private async ask(step: number): Promise<Awaited> {
    const { group, member } = this.subscription;
    const topic = this.topic.definition;
    const ref = { topic, group: group.definition };
    const request = create(ListUnfinishedKeysRequestSchema, { group: group.settings.name, member, step });
    const ids = new Set(topic.queueShards.slice(0, topic.keySteps[step]!.from));
    const answers = await Promise.all(
      [...ids].map(async (id) =>
        this.deps.findShard?.(id)?.administer(KeyMoves.method.listUnfinishedKeys, ref, request),
      ),
    );
    if (answers.some((answer) => !answer || answer.any)) return "any";
    return new Set(answers.flatMap((answer) => answer!.keyHashes));
  }
}
