// The one judge of every fault test. Record into a History, heal, drain, record a final read of each topic, and then
// expect `check(history)` to be empty.
import type { History, Lease, Observation, Operation, OperationKind, Place, Send } from "./history.js";

export * from "./history.js";

export type Rule =
  /** A message that was confirmed, or that somebody saw, is not in the final read. */
  | "lost"
  /** One offset names two messages. */
  | "offset-reused"
  /** One message has two offsets or two ids. */
  | "duplicated"
  /** A queue's offsets do not count up by one. */
  | "gap"
  /** A message was seen that was never sent, or was refused, rolled back, cancelled or not yet committed. */
  | "phantom"
  /** A transaction or a cancellation got two opposite answers. */
  | "two-outcomes"
  /** A message was enqueued or seen before its time. */
  | "early"
  /** An order key's messages are in two queues, or not in the order of the sends. */
  | "stored-out-of-order"
  /** A group never processed a message, and has no dead letter to account for that. */
  | "undelivered"
  /** A group got a message that its filter does not pass. */
  | "unfiltered"
  /** A handler started before the one ahead in its sequence was done. */
  | "skipped-ahead"
  /** A message came after a later one of its sequence had been acknowledged. */
  | "stepped-back"
  | "redelivered-after-ack"
  /** Two live leases on one message or one sequence. */
  | "two-leases"
  /** Of a transaction's messages, or of an acknowledgement and what it emitted, only some took effect. */
  | "not-atomic"
  /** A message that was processed has what it emits stored more than once, or never. */
  | "not-once"
  | "replicas-differ";

export interface Violation {
  rule: Rule;
  detail: string;
}

/** So that a badly broken run still gives a report that can be read. */
const VIOLATIONS_PER_RULE_MAX = 5;

type Report = (rule: Rule, detail: string) => void;

/** Everything recorded about one message. */
interface Story {
  value: string;
  send: Send;
  operations: Record<OperationKind, Operation[]>;
  observations: Observation[];
  /** From the first observation or receipt that has it. */
  place: Place;
}

export function check(history: History): Violation[] {
  const violations: Violation[] = [];
  const counts = new Map<Rule, number>();
  const report: Report = (rule, detail) => {
    counts.set(rule, (counts.get(rule) ?? 0) + 1);
    if (counts.get(rule)! <= VIOLATIONS_PER_RULE_MAX) violations.push({ rule, detail });
  };
  const stories = gatherStories(history, report);
  checkPlaces(history, stories, report);
  checkFinalReads(history, stories, report);
  for (const story of stories) checkVisibility(history, story, report);
  checkStoredOrder(history, stories, report);
  checkTransactionsOfSeveral(stories, report);
  checkEmitted(history, stories, report);
  for (const group of history.groups.keys()) checkGroup(history, group, stories, report);
  for (const [shard, digests] of history.replicas) {
    if (new Set(digests.values()).size > 1) report("replicas-differ", `${shard}: ${JSON.stringify([...digests])}`);
  }
  return violations;
}

function groupBy<T>(items: Iterable<T>, keyOf: (item: T) => string): Map<string, T[]> {
  const groups = new Map<string, T[]>();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return groups;
}

const succeeded = (operation: Operation) => operation.outcome === "succeeded";
const mayHaveHappened = (operation: Operation) => operation.outcome !== "failed";
const show = ({ value, send, place }: Story) => `${value} (${send.topic}/${place.queue ?? "?"}/${place.offset ?? "?"})`;

function gatherStories(history: History, report: Report): Story[] {
  const stories = new Map<string, Story>();
  for (const operation of history.operations) {
    const { value, send, kind } = operation;
    if (send && !stories.has(value)) {
      const operations = { send: [], commit: [], rollback: [], cancel: [], ack: [] };
      stories.set(value, { value, send, operations, observations: [], place: {} });
    }
    const story = stories.get(value);
    if (!story) throw new Error(`The history has a ${kind} of ${value}, but no send.`);
    story.operations[kind].push(operation);
  }
  for (const observation of history.observations) {
    const story = stories.get(observation.value);
    if (story?.send.topic === observation.topic) story.observations.push(observation);
    else report("phantom", `${observation.value} was seen in ${observation.topic}, but never sent there`);
  }
  return [...stories.values()];
}

/** The confirmations that the cluster must stand by. */
function bindingReceipts(history: History, { send, operations }: Story): Operation[] {
  const weak = history.topics.get(send.topic)?.async && !send.half && send.notBeforeMs === undefined;
  const sends = operations.send.filter((operation) => !weak || operation.startStep > history.lastFailoverStep);
  return [...sends, ...operations.commit].filter(succeeded);
}

function checkPlaces(history: History, stories: Story[], report: Report): void {
  const owners = new Map<string, string>();
  for (const story of stories) {
    const claims = [...story.observations, ...bindingReceipts(history, story).map(({ place }) => place)];
    for (const field of ["id", "queue", "offset"] as const) {
      const named = [...new Set(claims.map((claim) => claim[field]))].filter((value) => value !== undefined);
      Object.assign(story.place, { [field]: named[0] });
      if (named.length > 1) report("duplicated", `${story.value} has as its ${field} ${named.join(" and ")}`);
    }
    for (const { queue, offset } of claims) {
      if (offset === undefined) continue;
      const slot = `${story.send.topic}/${queue}/${offset}`;
      const owner = owners.get(slot) ?? story.value;
      owners.set(slot, story.value);
      if (owner !== story.value) report("offset-reused", `${slot} names both ${owner} and ${story.value}`);
    }
  }
}

function mustBeEnqueued(history: History, story: Story): boolean {
  const { send, operations } = story;
  if (story.observations.length > 0 || history.enqueued.has(story.value)) return true;
  if (!send.half) return bindingReceipts(history, story).length > 0 && !operations.cancel.some(mayHaveHappened);
  if (operations.commit.some(succeeded)) return true;
  // Every transaction is decided by the end, so one that was only ever told to commit has committed.
  return operations.send.some(succeeded) && operations.commit.length > 0 && !operations.rollback.some(mayHaveHappened);
}

function checkFinalReads(history: History, stories: Story[], report: Report): void {
  const storiesByTopic = groupBy(stories, ({ send }) => send.topic);
  for (const [topic, rules] of history.topics) {
    const read = history.finalReads.get(topic);
    if (!read) throw new Error(`The history has no final read of ${topic}.`);
    const earliest = (queue: number) => (rules.expires ? (read.earliestOffsets[queue] ?? 0) : 0);
    const nextOffsets = new Map<number, number>();
    for (const { queue, offset } of read.messages) {
      const expected = nextOffsets.get(queue) ?? earliest(queue);
      if (offset !== expected) report("gap", `${topic}/${queue} has offset ${offset} where ${expected} belongs`);
      nextOffsets.set(queue, offset + 1);
    }
    const present = new Set(read.messages.map(({ value }) => value));
    for (const story of storiesByTopic.get(topic) ?? []) {
      if (present.has(story.value) || !mustBeEnqueued(history, story)) continue;
      const { queue = 0, offset = 0 } = story.place;
      if (offset >= earliest(queue)) report("lost", `${show(story)} is not in the final read`);
    }
  }
}

function checkVisibility(history: History, story: Story, report: Report): void {
  const { send, operations, observations } = story;
  const rolledBack = operations.rollback.some(succeeded);
  const cancelled = operations.cancel.some(succeeded);
  if (rolledBack && operations.commit.some(succeeded)) {
    report("two-outcomes", `${show(story)} was both committed and rolled back`);
  }
  if (cancelled && history.enqueued.has(story.value)) {
    report("two-outcomes", `${show(story)} was both cancelled and enqueued`);
  }
  const first = observations[0];
  if (!first) return;
  const allowedBy = (operation: Operation) => mayHaveHappened(operation) && operation.startStep < first.step;
  if (!operations.send.some(allowedBy)) report("phantom", `${show(story)} was refused, but seen`);
  else if (rolledBack) report("phantom", `${show(story)} was rolled back, but seen`);
  else if (cancelled) report("phantom", `${show(story)} was cancelled, but seen`);
  else if (send.half && !operations.commit.some(allowedBy)) report("phantom", `${show(story)} was seen uncommitted`);

  const earlyMs = (send.notBeforeMs ?? -Infinity) - Math.min(first.atMs, first.storedAtMs ?? Infinity);
  if (earlyMs > 0) report("early", `${show(story)} came ${earlyMs} ms early`);
}

/** In a key's order. A message with no known place comes last. */
function byPlace({ place: a }: Story, { place: b }: Story): number {
  const last = Number.MAX_SAFE_INTEGER;
  const queueOf = ({ queue, offset }: Place) => (offset === undefined ? last : (queue ?? 0));
  return queueOf(a) - queueOf(b) || (a.offset ?? last) - (b.offset ?? last);
}

function checkStoredOrder(history: History, stories: Story[], report: Report): void {
  const keyed = stories.filter(({ send, place }) => send.orderKey !== undefined && place.offset !== undefined);
  for (const sequence of groupBy(keyed, ({ send }) => `${send.topic}/${send.orderKey}`).values()) {
    const latest = new Map<string | undefined, Story>();
    for (const story of sequence) {
      if (story.place.queue !== sequence[0]!.place.queue && !history.topics.get(story.send.topic)?.rebalanced) {
        report("stored-out-of-order", `${show(story)} is not in the queue of ${show(sequence[0]!)}`);
      }
      // These take their place later than their first send.
      if (story.send.half || story.send.notBeforeMs !== undefined || story.operations.send.length > 1) continue;
      if (story.send.transaction !== undefined || story.send.emittedBy) continue;
      const ahead = latest.get(story.send.producer);
      if (ahead && byPlace(ahead, story) > 0) {
        report("stored-out-of-order", `${show(story)} overtook ${show(ahead)}`);
      }
      latest.set(story.send.producer, story);
    }
  }
}

const isStored = ({ observations }: Story) => observations.length > 0;
const mayBeCancelled = ({ operations }: Story) => operations.cancel.some(mayHaveHappened);

function checkTransactionsOfSeveral(stories: Story[], report: Report): void {
  const byValue = new Map(stories.map((story) => [story.value, story]));
  for (const story of stories) {
    const first = byValue.get(story.send.transaction ?? "");
    if (!first) continue;
    const [stored, missing] = isStored(story) ? [story, first] : [first, story];
    if (isStored(stored) && !isStored(missing) && !mayBeCancelled(missing))
      report("not-atomic", `${show(stored)} is stored without ${show(missing)}`);
    const isAllowed = (commit: Operation) => mayHaveHappened(commit) && commit.startStep < story.observations[0]!.step;
    if (isStored(story) && !first.operations.commit.some(isAllowed))
      report("phantom", `${show(story)} was seen uncommitted`);
  }
}

function checkEmitted(history: History, stories: Story[], report: Report): void {
  const emitted = stories.filter(({ send }) => send.emittedBy);
  const sourceOf = ({ send }: Story) => `${send.emittedBy!.message.value} in ${send.emittedBy!.group}`;
  for (const [source, all] of groupBy(emitted, sourceOf)) {
    const attempts = [...groupBy(all, ({ send }) => String(send.emittedBy!.startStep)).values()];
    for (const some of attempts) {
      const { acknowledgement, processedStep } = some[0]!.send.emittedBy!;
      const [stored, missing] = [some.find(isStored), some.find((one) => !isStored(one) && !mayBeCancelled(one))];
      if (stored && (processedStep > stored.observations[0]!.step || acknowledgement?.outcome === "failed"))
        report("not-atomic", `${show(stored)} is stored, but its attempt at ${source} was not acknowledged`);
      else if (missing && (stored || acknowledgement?.outcome === "succeeded"))
        report("not-atomic", `${source} was acknowledged without ${show(missing)}`);
    }
    const count = attempts.filter((some) => some.some(isStored)).length;
    const { group, message } = all[0]!.send.emittedBy!;
    const isDead = history.groups.get(group)!.deadLetters.has(message.value);
    if (count !== (isDead ? 0 : 1)) report("not-once", `what ${source} emits is stored ${count} times`);
  }
  checkEmittedOrder(history, stories, report);
}

/** What one sequence emits under one order key is stored in the order of the sequence. */
function checkEmittedOrder(history: History, stories: Story[], report: Report): void {
  const byValue = new Map(stories.map((story) => [story.value, story]));
  const inputOf = ({ send }: Story) => byValue.get(send.emittedBy!.message.value)!;
  const ordered = stories.filter((story) => {
    const { emittedBy, orderKey, notBeforeMs } = story.send;
    if (!emittedBy || orderKey === undefined || notBeforeMs !== undefined || !isStored(story)) return false;
    return history.groups.get(emittedBy.group)!.order !== "none" && inputOf(story).send.orderKey !== undefined;
  });
  const pathOf = (story: Story) =>
    JSON.stringify([story.send.emittedBy!.group, inputOf(story).send.orderKey, story.send.topic, story.send.orderKey]);
  for (const sequence of groupBy(ordered, pathOf).values()) {
    sequence.sort((a, b) => byPlace(inputOf(a), inputOf(b)));
    for (const [index, story] of sequence.entries()) {
      const ahead = sequence[index - 1];
      if (ahead && byPlace(ahead, story) > 0) report("stored-out-of-order", `${show(story)} overtook ${show(ahead)}`);
    }
  }
}

function checkGroup(history: History, group: string, stories: Story[], report: Report): void {
  const { topic, order, onDeadLetter = "block", passes = () => true, deadLetters } = history.groups.get(group)!;
  const leases = groupBy(
    history.leases.filter((lease) => lease.group === group),
    ({ message }) => message.value,
  );
  for (const value of leases.keys()) if (!passes(value)) report("unfiltered", `${group} got ${value}`);

  const sequenceOf = ({ value, send, place }: Story) => {
    if (order === "queue") return `queue ${place.queue}`;
    return order === "key" && send.orderKey !== undefined ? `key ${send.orderKey}` : `message ${value}`;
  };
  const owed = stories
    .filter((story) => story.send.topic === topic && passes(story.value) && mustBeEnqueued(history, story))
    .sort(byPlace);
  for (const sequence of groupBy(owed, sequenceOf).values()) {
    const turns = sequence.map((story) => ({
      name: `${show(story)} in ${group}`,
      leases: leases.get(story.value) ?? [],
      dead: deadLetters.has(story.value),
      mayExpire: story.send.mayExpire === true,
    }));
    checkProgress(turns, onDeadLetter === "continue", report);
    checkAcknowledgements(turns, report);
    checkExclusion(turns, report);
  }
}

/** One message's turn in a sequence. */
interface Turn {
  name: string;
  /** In the order of their starts. */
  leases: Lease[];
  dead: boolean;
  mayExpire: boolean;
}

const earliestOf = (steps: number[]) => steps.reduce((least, step) => Math.min(least, step), Infinity);

function checkProgress(turns: Turn[], continuesPastDead: boolean, report: Report): void {
  let ahead = { name: "", doneStep: -1 };
  let blocked = false;
  for (const { name, leases, dead, mayExpire } of turns) {
    if (leases[0] && leases[0].startStep < ahead.doneStep) {
      report("skipped-ahead", `${name} started before ${ahead.name} was done`);
    }
    let doneStep = earliestOf(leases.map((lease) => lease.processedStep));
    if (mayExpire || (dead && continuesPastDead)) doneStep = Math.min(doneStep, leases.at(-1)?.startStep ?? -1);
    if (doneStep === Infinity && !dead && !blocked) report("undelivered", `${name} was never processed`);
    blocked ||= dead && !continuesPastDead && !mayExpire;
    if (doneStep > ahead.doneStep) ahead = { name, doneStep };
  }
}

function checkAcknowledgements(turns: Turn[], report: Report): void {
  let behind = { name: "", ackedStep: Infinity };
  for (const { name, leases } of turns.toReversed()) {
    const acks = leases.flatMap((lease) => lease.acknowledgement ?? []).filter(succeeded);
    const ackedStep = earliestOf(acks.map((ack) => ack.endStep));
    const lastStart = leases.at(-1)?.startStep ?? -1;
    if (lastStart > ackedStep) report("redelivered-after-ack", `${name} came again`);
    else if (lastStart > behind.ackedStep) report("stepped-back", `${name} came after ${behind.name} was acknowledged`);
    if (ackedStep < behind.ackedStep) behind = { name, ackedStep };
  }
}

function checkExclusion(turns: Turn[], report: Report): void {
  const all = turns.flatMap(({ name, leases }) => leases.map((lease) => ({ name, lease })));
  let holder: (typeof all)[number] | undefined;
  for (const next of all.sort((a, b) => a.lease.startStep - b.lease.startStep)) {
    if (holder && holder.lease.endStep > next.lease.startStep) {
      report(
        "two-leases",
        `${next.lease.member} started ${next.name} while ${holder.lease.member} held ${holder.name}`,
      );
    }
    if (!holder || next.lease.endStep > holder.lease.endStep) holder = next;
  }
}
