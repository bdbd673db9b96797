/** Logs the name server's definitions before the shard acts on them. */
import { Edge, type Position } from "../../../gen/gantry/v1/message_pb.js";
import type { GroupDefinition, TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { messageFilter } from "../state/filter/message-filter.js";
import type { GroupState, OffsetsByQueue, Subscription } from "../state/groups/groups.js";
import { changeEntries, startEntries } from "../state/groups/history.js";
import type { EventInit } from "../state/records/records.js";
import type { TopicState } from "../state/topics.js";
import { groupNotFound, topicNotFound } from "../../common/model/names.js";
import type { GroupRef } from "../../common/model/shard-api.js";
import type { DispatchView } from "./delivery/dispatch/dispatch-view.js";
import { KeyCounts } from "./queries/key-counts.js";
import type { Needs } from "./parts.js";
import { ownQueues, resolvePosition } from "./delivery/positions.js";
import { Turns } from "./turns.js";

export interface OpenGroup {
  readonly topic: TopicState;
  readonly group: GroupState;
}

export interface DefinitionListener {
  groupChanged(group: GroupState, movedQueues: readonly number[]): void;
  groupDropped(group: GroupState): void;
  dispatcherOf(subscription: Subscription): { readonly view: DispatchView } | undefined;
}

/** The queues that the topic had when the group was created or the seek was made. Later queues hold only later messages. */
function existedThen(queues: readonly number[], { topicQueues }: { topicQueues: number }): readonly number[] {
  return topicQueues === 0 ? queues : queues.filter((queue: number): boolean => queue < topicQueues);
}

/** A seek drops the parked keys, so the messages that retention has removed from them must be counted as missed first. */
function missedBeforeSeek(keys: KeyCounts, subscription: Subscription, starts: OffsetsByQueue): EventInit[] {
  const queues = [...subscription.queues.keys()]
    .map((queue) => ({ queue, missed: queue in starts ? keys.cutFromParked(subscription, queue) : 0 }))
    .filter(({ missed }) => missed > 0);
  const { group, member } = subscription;
  return queues.length > 0 ? [{ case: "progress", value: { groupId: group.id, member, queues } }] : [];
}

export class Definitions {
  private readonly turns: Turns = new Turns();

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock" | "background">,
    private readonly listener: DefinitionListener,
  ) {}

  topic(definition: TopicDefinition): TopicState {
    const { state, journal } = this.deps;
    if (journal.stopped) throw journal.stopped;
    if (state.droppedIds.has(definition.id)) throw topicNotFound(definition.settings!.name);
    let topic = state.topics.byId.get(definition.id);
    if ((topic?.definition.version ?? 0) < definition.version) {
      journal.write([{ case: "topicDefined", value: definition }]);
      topic = state.topics.byId.get(definition.id);
    }
    // Version 0 defines nothing.
    if (!topic) throw topicNotFound(definition.settings!.name);
    return topic;
  }

  async group(ref: GroupRef): Promise<OpenGroup> {
    if (this.isNew(ref)) await this.turns.run(() => this.define(ref));
    return this.current(ref);
  }

  /** For use after a wait, when the group may have been dropped. */
  current(ref: GroupRef): OpenGroup {
    const topic = this.topic(ref.topic);
    const group = this.deps.state.groups.byId.get(ref.group.id);
    if (!group) throw groupNotFound(topic.name, ref.group.settings!.name);
    return { topic, group };
  }

  dropTopic(topicId: string): void {
    if (!this.deps.state.droppedIds.has(topicId)) this.deps.journal.write([{ case: "topicDropped", value: topicId }]);
  }

  dropGroup(groupId: string): void {
    const { state, journal } = this.deps;
    const group = state.groups.byId.get(groupId);
    if (!state.droppedIds.has(groupId)) journal.write([{ case: "groupDropped", value: groupId }]);
    if (group) this.listener.groupDropped(group);
  }

  private isNew({ group: { id, version } }: GroupRef): boolean {
    const { groups, droppedIds } = this.deps.state;
    return !droppedIds.has(id) && (groups.byId.get(id)?.definition.version ?? 0) < version;
  }

  private async define(ref: GroupRef): Promise<void> {
    const { state, journal, clock } = this.deps;
    // A filter that does not compile must be refused before it is logged, or the log could not be replayed.
    messageFilter(ref.group.settings!.filter);
    const offsets = await this.startsOf(this.topic(ref.topic), ref.group);
    const subscriptions =
      offsets.size > 0 ? [...(state.groups.byId.get(ref.group.id)?.subscriptions.values() ?? [])] : [];
    const keys = new KeyCounts(this.deps, this.topic(ref.topic));
    for (const subscription of subscriptions) await keys.refresh(subscription);
    const topic = this.topic(ref.topic);
    if (!this.isNew(ref)) return;
    const starts: OffsetsByQueue = {};
    for (const [queue, offset] of offsets) {
      const { heldFrom, earliest, next } = topic.queue(queue);
      const lowest = state.groups.byId.has(ref.group.id) ? heldFrom : earliest;
      if (next > 0) starts[queue] = offset < earliest ? lowest : Math.min(offset, next);
    }
    const defined = { definition: ref.group, starts, timeMs: clock.wallMs() };
    const missed = subscriptions.flatMap((one) => missedBeforeSeek(keys, one, starts));
    journal.writeInParts([
      ...missed,
      ...this.historyOf(topic, ref.group, starts),
      { case: "groupDefined", value: defined },
    ]);
    this.listener.groupChanged(state.groups.byId.get(ref.group.id)!, Object.keys(starts).map(Number));
  }

  private historyOf(topic: TopicState, definition: GroupDefinition, starts: OffsetsByQueue): EventInit[] {
    const group = this.deps.state.groups.byId.get(definition.id);
    const scannedTo = (one: Subscription, queue: number): number =>
      this.listener.dispatcherOf(one)?.view.scannedTo(queue) ?? 0;
    if (group) return changeEntries(topic, group, definition, starts, scannedTo);
    const startsLate = Object.entries(starts).some(([queue, start]) => start > topic.queue(Number(queue)).heldFrom);
    return startsLate ? startEntries(topic, { id: definition.id, lastDeadLetter: 0 }, "", starts) : [];
  }

  /** The offsets that this version moves the group to: its start if the group is new, and the target of a seek not yet made. */
  private async startsOf(topic: TopicState, group: GroupDefinition): Promise<Map<number, number>> {
    const { id, settings, seek } = group;
    const { state, reader } = this.deps;
    const knownVersion = state.groups.byId.get(id)?.definition.version ?? 0;
    const starts = new Map<number, number>();
    if (knownVersion === 0) {
      const from = await resolvePosition(reader, topic, existedThen(topic.ownQueues, group), settings!.start);
      for (const queue of topic.ownQueues) starts.set(queue, from.get(queue) ?? 0);
    }
    if (seek && seek.version > knownVersion) {
      const moves = await resolvePosition(reader, topic, existedThen(ownQueues(topic, seek.queues), seek), seek.to);
      for (const [queue, offset] of moves) starts.set(queue, await this.reachHeld(topic, queue, offset, seek.to));
    }
    return starts;
  }

  /** A seek to the earliest message, or to a time as early as a held one, must not pass the group's held messages. */
  private async reachHeld(topic: TopicState, queue: number, offset: number, to: Position | undefined): Promise<number> {
    const { heldFrom, earliest } = topic.queue(queue);
    const place = to?.place;
    if (heldFrom === earliest || place?.case === "offsets") return offset;
    if (place?.case === "timeMs") return this.deps.reader.offsetAt(topic, queue, Number(place.value), "heldFrom");
    return place?.value === Edge.LATEST ? offset : heldFrom;
  }
}
