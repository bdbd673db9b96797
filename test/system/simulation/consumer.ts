import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { randomId } from "../../../src/common/model/ids.js";
import type { GroupRef, Settlement, ShardApi } from "../../../src/common/model/shard-api.js";
import type { History, Lease } from "../../support/history.js";
import type { Shard } from "../../support/lone-shard.js";
import { emittedBatches, type MessageInit, RecordingMember, spansOf } from "../../support/shard-harness.js";
import { type Client, seenMessageOf } from "./client.js";
import type { Machine } from "./machine.js";
import type { Process, World } from "./world.js";

const ACK: Settlement = { kind: "ack" };
const FAILURE: Settlement = { kind: "nack", error: "failed", delayMs: undefined, giveUp: false };
const OUTAGE_FAILURES: Settlement[] = [400, 5000].map((delayMs) => ({ ...FAILURE, error: "down", delayMs }));
const DEFERRAL: Settlement = { kind: "defer", delayMs: 150 };

/** What a delivery sends with its acknowledgement. */
export type Emits = (lease: Lease, message: ReceivedMessage) => { topic: TopicDefinition; message: MessageInit }[];

/**
 * Two members of a group, on one shard. They move to a newer leader together and never go back, because nothing keeps
 * a deposed leader from redelivering until it learns that it is one.
 */
export class Consumer {
  private epoch = 0;
  private session: { process: Process | undefined; open: boolean; members: RecordingMember[] } | undefined;

  constructor(
    private readonly parts: { world: World; client: Client; history: History },
    private readonly ref: GroupRef,
    private readonly shard: number,
    private readonly fails: (value: string) => boolean,
    private readonly emits?: Emits,
  ) {}

  async run(): Promise<never> {
    const { world, client } = this.parts;
    const epochAt = (machine: Machine) => machine.replica(this.shard)?.leader?.epoch ?? 0;
    for (; ; await world.sleep(world.between(50, 250))) {
      const newest = client.servers(this.shard).sort((a, b) => epochAt(b) - epochAt(a))[0];
      if (!newest || epochAt(newest) < this.epoch) continue;
      const { session } = this;
      if (session?.open && epochAt(newest) === this.epoch && !session.members.some(({ ended }) => ended)) continue;
      this.epoch = epochAt(newest);
      await this.connect(newest);
    }
  }

  private async connect(machine: Machine): Promise<void> {
    const { world, client } = this.parts;
    this.hangUp();
    const session = (this.session = { process: machine.process, open: true, members: [] as RecordingMember[] });
    const join = async (api: ShardApi, name: string) => {
      const member = new RecordingMember(api as Shard, { maxMessages: 4 });
      member.onResponse = ({ messages }) => {
        world.after(world.latency(1), () => session.open && this.handle(machine, name, member, messages));
      };
      member.membership = await api.join(
        this.ref,
        { id: randomId(), name, concurrency: 0, keepsSequence: false },
        member,
      );
      session.members.push(member);
      if (session.open) member.membership.wake();
      else member.leave();
    };
    await client
      .call(machine, this.shard, (api) => Promise.all([join(api, "one"), join(api, "two")]))
      .catch(() => this.hangUp());
  }

  private hangUp(): void {
    const { session } = this;
    if (!session?.open) return;
    session.open = false;
    const how = this.parts.world.pick(["lost", "stopped"] as const);
    session.process?.schedule(1, () => session.members.forEach((member) => member.ended ?? member.leave(how)));
  }

  private handle(machine: Machine, name: string, member: RecordingMember, messages: ReceivedMessage[]): void {
    const { history, client, world } = this.parts;
    const { session } = this;
    const leases = messages.map((message) => {
      const lease = history.deliver(this.ref.group.settings!.name, name, seenMessageOf(message));
      const { value } = lease.message;
      const leasedAtMs = message.leaseEndsAtMs - this.ref.group.settings!.ackTimeoutMs!;
      if (message.ttlMs > 0n && leasedAtMs >= message.storedAtMs + message.ttlMs)
        throw new Error(`${value} was delivered after it had expired.`);
      const isInOutage = value.startsWith("outage") && message.attempt === 1;
      const result = isInOutage ? world.pick(OUTAGE_FAILURES) : this.fails(value) ? FAILURE : ACK;
      const outcome = world.chance(isInOutage ? 0.3 : 0.05) ? DEFERRAL : result;
      const emitted = this.emits?.(lease, message).map((one) => ({ ...one, lease: message.lease })) ?? [];
      const ack = outcome === ACK ? lease.ack() : undefined;
      lease.ended();
      return { message, outcome, ack, emitted };
    });
    for (const settlement of [ACK, FAILURE, DEFERRAL, ...OUTAGE_FAILURES]) {
      const some = leases.filter(({ outcome }) => outcome === settlement);
      if (some.length === 0) continue;
      const spans = spansOf(some.map(({ message }) => message));
      const emitted = settlement === ACK ? emittedBatches(some.flatMap((one) => one.emitted)) : [];
      const settle = (api: ShardApi) =>
        (emitted.length > 0 ? api.ackAndSend(spans, emitted) : api.settle(spans, settlement)).finally(() =>
          member.membership.wake(),
        );
      client.call(machine, this.shard, settle).then(
        (stale) => stale.length === 0 && some.forEach(({ ack }) => ack?.succeeded()),
        () => this.session === session && this.hangUp(),
      );
    }
  }
}
