/** What the Index is searched by. docs/records.md lists each term with its rank. */
import type { Delayed, HeldMessage, TimerSlot } from "../../../../gen/gantry/store/v1/records_pb.js";
import { isSenderId } from "../../../common/model/ids.js";
import type { HistoryEntry } from "../../../../gen/gantry/store/v1/history_pb.js";
import { MESSAGE_TAGS } from "../../../common/model/encoding/message-scan.js";
import { SENDER_ID_AT, senderIdBytes } from "../../../common/model/encoding/origin.js";
import { writeUtf8 } from "../../../common/model/encoding/text.js";
import { LastBytes, WireReader } from "../../../common/model/encoding/wire.js";
import { type Rank, RANK_MAX, type Term, type TermSink } from "../../log/log-store.js";
import { timersIn } from "./delayed.js";
import { identityOf, identityText } from "./idempotency.js";
import { lookupKeysOf } from "./message-fields.js";
import { heldMessage, isIndexedEvent, isRun, peekEvent } from "./records.js";
import {
  readRun,
  type Run,
  RUN_HEADER_BYTES,
  hasDeliveryOptions,
  hasMovedKeys,
  prioritiesOf,
  runEnd,
  wasDelayed,
} from "./run.js";

/** Raise this when a change here makes older index files give wrong results. They are then rebuilt from the log. */
export const INDEXER_VERSION = 1;

/** Above every time. Under its idempotency key a held message ranks from here on, and so is inside every window. */
export const HELD_MAJOR: number = 2 ** 47;

/** The top four bits of a term, so that no user's key can collide with a term of another kind. */
const KIND = {
  offset: 1,
  time: 2,
  id: 3,
  orderKey: 4,
  lookupKey: 5,
  idempotencyKey: 6,
  batch: 7,
  timer: 8,
  deadLetter: 9,
  deadLetterAt: 10,
  notice: 11,
  failurePage: 12,
  verdict: 13,
  checkpoint: 14,
  filter: 15,
} as const;

function mix(value: number): number {
  let mixed = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
  mixed = Math.imul(mixed ^ (mixed >>> 13), 0xc2b2ae35);
  return mixed ^ (mixed >>> 16);
}

function finish(kind: number, high: number, low: number): Term {
  const mixedHigh = mix(high);
  const mixedLow = mix(low ^ mixedHigh);
  return { high: ((kind << 28) | (mix(mixedHigh + mixedLow) >>> 4)) >>> 0, low: mixedLow >>> 0 };
}

let lastScope = { id: "", term: { high: NaN, low: NaN } };

/** A topic's or group's random id, as the seed of its terms. */
function scopeOf(id: string): Term {
  if (id !== lastScope.id)
    lastScope = { id, term: { high: parseInt(id.slice(0, 8), 16), low: parseInt(id.slice(8), 16) } };
  return lastScope.term;
}

const NO_SCOPE: Term = { high: 0, low: 0 };

function numberTerm(kind: number, scope: Term, value: number): Term {
  return finish(kind, scope.high, scope.low + value);
}

/** Terms can collide, so a reader that searches by a key must check the key in the record. */
function bytesTerm(
  kind: number,
  scope: Term,
  bytes: Uint8Array,
  start: number,
  end: number,
  setBits: number = 0,
): Term {
  let high = scope.high | 0;
  let low = (scope.low + end - start) | 0;
  for (let at = start; at < end; at++) {
    const byte = bytes[at]! | setBits;
    high = Math.imul(high ^ byte, 0x01000193);
    low = Math.imul(((low << 13) | (low >>> 19)) ^ byte, 0x9e3779b1);
  }
  return finish(kind, high, low);
}

const keyScratch = Buffer.allocUnsafeSlow(1024);

/** Order keys are ranked by offset, so a key that has moved needs another term in each queue. */
function scopeInQueue(scope: Term, queue: number): Term {
  return queue === 0 ? scope : { high: scope.high, low: scope.low + queue };
}

function keyTerm(kind: number, scopeId: string, key: string, queue: number = 0): Term {
  const length = Buffer.byteLength(key);
  const bytes = length <= keyScratch.length ? keyScratch : Buffer.allocUnsafe(length);
  return bytesTerm(kind, scopeInQueue(scopeOf(scopeId), queue), bytes, 0, writeUtf8(bytes, 0, key, length));
}

/** Every kind is taken, so the runs with a priority are indexed as a queue of their own, numbered above all real ones. */
function priorityTerm(scope: Term, queue: number, priority: number): Term {
  return numberTerm(KIND.offset, scope, priority * 2 ** 24 + queue);
}

/**
 * A sender's id is hex, and is found in either letter case. So each byte is hashed with its bit 5 set. Ids end in a
 * counter, and the last digit is left out, so that a batch needs one entry for 16 messages.
 */
function senderIdTerm(scope: Term, bytes: Uint8Array, start: number, length: number): Term {
  return bytesTerm(KIND.lookupKey, scope, bytes, start, start + length - 1, 0x20);
}

export const terms = {
  offset: (topicId: string, queue: number): Term => numberTerm(KIND.offset, scopeOf(topicId), queue),
  priority: (topicId: string, queue: number, priority: number): Term => priorityTerm(scopeOf(topicId), queue, priority),
  time: (topicId: string, queue: number): Term => numberTerm(KIND.time, scopeOf(topicId), queue),
  id: (epoch: number): Term => numberTerm(KIND.id, NO_SCOPE, epoch),
  /** `movedTo` is the queue, if a rebalance moved the key there. */
  orderKey: (topicId: string, key: string, movedTo: number = 0): Term => keyTerm(KIND.orderKey, topicId, key, movedTo),
  lookupKey: (topicId: string, key: string): Term => keyTerm(KIND.lookupKey, topicId, key),
  senderId: (topicId: string, id: string): Term => senderIdTerm(scopeOf(topicId), Buffer.from(id), 0, id.length),
  idempotencyKey: (topicId: string, key: string, scope: string): Term =>
    keyTerm(KIND.idempotencyKey, topicId, scope === "" ? key : identityText(key, scope)),
  /** Finds a scoped key when its scope is unknown. */
  broughtId: (topicId: string, key: string): Term => keyTerm(KIND.idempotencyKey, topicId, identityText(key, "")),
  batch: (producer: Uint8Array): Term => bytesTerm(KIND.batch, NO_SCOPE, producer, 0, producer.length),
  timer: (wheel: number): Term => numberTerm(KIND.timer, NO_SCOPE, wheel),
  timerKey: (topicId: string, key: string): Term => keyTerm(KIND.timer, topicId, key),
  reply: (topicId: string, epoch: number): Term => numberTerm(KIND.id, scopeOf(topicId), epoch),
  deadLetter: (groupId: string): Term => numberTerm(KIND.deadLetter, scopeOf(groupId), 0),
  deadLetterAt: (groupId: string, queue: number): Term => numberTerm(KIND.deadLetterAt, scopeOf(groupId), queue),
  failurePage: (groupId: string): Term => numberTerm(KIND.failurePage, scopeOf(groupId), 0),
  notice: (topicId: string): Term => numberTerm(KIND.notice, scopeOf(topicId), 0),
  verdicts: (groupId: string, member: string, queue: number): Term =>
    keyTerm(KIND.verdict, groupId, `${member}/${queue}`),
  checkpoints: (groupId: string, member: string, queue: number): Term =>
    keyTerm(KIND.checkpoint, groupId, `${member}/${queue}`),
  filters: (groupId: string): Term => numberTerm(KIND.filter, scopeOf(groupId), 0),
} as const;

function add(sink: TermSink, term: Term, major: number, minor: number): void {
  sink.add(term.high, term.low, major, minor);
}

/** Remembers recent terms of one run, so that a key that fills it gets one entry and not one for each message. */
const recent = { high: new Uint32Array(256), low: new Uint32Array(256), run: new Float64Array(256), runs: 0 };

function addOnce(sink: TermSink, term: Term, major: number, minor: number): void {
  const slot = term.low & 255;
  if (recent.run[slot] === recent.runs && recent.low[slot] === term.low && recent.high[slot] === term.high) return;
  recent.run[slot] = recent.runs;
  recent.low[slot] = term.low;
  recent.high[slot] = term.high;
  sink.add(term.high, term.low, major, minor);
}

function indexKeys(run: Run, scope: Term, sink: TermSink): void {
  const { record, storedAtMs } = run;
  const reader = new WireReader(record, RUN_HEADER_BYTES);
  const orderScope = scopeInQueue(scope, hasMovedKeys(run) ? run.queue : 0);
  const lastId = new LastBytes(record);
  recent.runs++;
  while (reader.at < record.length) {
    const messageBytes = reader.varint();
    for (const end = reader.at + messageBytes; reader.at < end;) {
      const tag = reader.varint();
      if (tag === MESSAGE_TAGS.orderKey) {
        const start = reader.delimited();
        addOnce(sink, bytesTerm(KIND.orderKey, orderScope, record, start, reader.at), runEnd(run) - 1, storedAtMs);
      } else if (tag === MESSAGE_TAGS.lookupKey) {
        const start = reader.delimited();
        addOnce(sink, bytesTerm(KIND.lookupKey, scope, record, start, reader.at), storedAtMs, run.firstSerial);
      } else if (tag === MESSAGE_TAGS.origin) {
        const start = reader.delimited();
        const length = senderIdBytes(record, start, reader.at);
        if (length > 0 && !lastId.repeatsAt(start + SENDER_ID_AT, length - 1))
          addOnce(sink, senderIdTerm(scope, record, start + SENDER_ID_AT, length), storedAtMs, run.firstSerial);
      } else reader.skip(tag);
    }
  }
}

function indexRun(run: Run, sink: TermSink): void {
  const scope: Term = { high: run.record.readUInt32BE(8), low: run.record.readUInt32BE(12) };
  add(sink, numberTerm(KIND.offset, scope, run.queue), runEnd(run) - 1, run.storedAtMs);
  add(sink, numberTerm(KIND.time, scope, run.queue), run.storedAtMs, run.firstOffset);
  const id = terms.id(run.epoch);
  const lastSerial = run.firstSerial + run.count - 1;
  if (!wasDelayed(run)) add(sink, id, lastSerial, run.firstSerial);
  else for (let serial = run.firstSerial; serial <= lastSerial; serial++) add(sink, id, serial, serial);
  if (run.hasKeys) indexKeys(run, scope, sink);
  if (!hasDeliveryOptions(run)) return;
  for (const priority of prioritiesOf(run))
    add(sink, priorityTerm(scope, run.queue, priority), runEnd(run) - 1, run.storedAtMs);
}

function indexHeldKey(held: HeldMessage, sink: TermSink): void {
  const identity = identityOf(heldMessage(held));
  if (!identity) return;
  const { epoch, serial } = held.id!;
  add(sink, terms.idempotencyKey(held.topicId, identity.key, identity.scope), HELD_MAJOR + epoch, serial);
}

/** A timer and its cancellation have the same rank under each of its lookup keys, as on its wheel. */
function indexTimerKeys(topicId: string, keys: readonly string[], slot: TimerSlot, sink: TermSink): void {
  for (const [index, key] of keys.entries())
    if (keys.indexOf(key) === index) add(sink, terms.timerKey(topicId, key), slot.dueAtMs, slot.number);
}

function indexDelayed(delayed: Delayed, sink: TermSink): void {
  const id = terms.id(delayed.held!.id!.epoch);
  const wheel = terms.timer(delayed.slot!.wheel);
  for (const { held, slot } of timersIn(delayed)) {
    add(sink, id, held!.id!.serial, held!.id!.serial);
    indexHeldKey(held!, sink);
    add(sink, wheel, slot!.dueAtMs, slot!.number);
    if (delayed.hasOwnWheel) indexTimerKeys(held!.topicId, lookupKeysOf(heldMessage(held!)), slot!, sink);
  }
}

/** Newest first, so that a bounded read leaves out the oldest. */
function indexHistory({ groupId, member, queue, position, kind }: HistoryEntry, sink: TermSink): void {
  const minor = RANK_MAX - position;
  if (kind.case === "verdict") {
    const term = terms.verdicts(groupId, member, queue);
    for (const offset of [kind.value.offset, ...kind.value.moreOffsets]) add(sink, term, offset, minor);
  } else if (kind.case === "replacedFilter") add(sink, terms.filters(groupId), 0, minor);
  else add(sink, terms.checkpoints(groupId, member, queue), 0, minor);
}

export function indexRecord(record: Buffer, sink: TermSink): void {
  if (isRun(record)) return indexRun(readRun(record), sink);
  if (!isIndexedEvent(record)) return;
  const addId = ({ epoch, serial }: { epoch: number; serial: number }): void =>
    add(sink, terms.id(epoch), serial, serial);
  const { case: kind, value } = peekEvent(record);
  switch (kind) {
    case "batchStored":
      return add(sink, terms.batch(value.producer), value.number, 0);
    case "idempotencyKeys":
      for (const [index, key] of value.keys.entries()) {
        const scope = value.scopes[index] ?? "";
        add(sink, terms.idempotencyKey(value.topicId, key, scope), value.timeMs, 0);
        if (scope !== "" && isSenderId(key)) add(sink, terms.broughtId(value.topicId, key), value.timeMs, 0);
      }
      return;
    case "deadLetter":
      add(sink, terms.deadLetter(value.groupId), value.number, 0);
      return add(sink, terms.deadLetterAt(value.groupId, value.held!.queue), value.offset, value.number);
    case "delayed":
      return indexDelayed(value, sink);
    case "delayCancelled":
      addId(value.id!);
      indexTimerKeys(value.topicId, value.lookupKeys, value.slot!, sink);
      return add(sink, terms.timer(value.slot!.wheel), value.slot!.dueAtMs, value.slot!.number);
    case "reply":
      return add(sink, terms.reply(value.held!.topicId, value.held!.id!.epoch), value.held!.id!.serial, 0);
    case "failurePage":
      return add(sink, terms.failurePage(value.groupId), value.position, 0);
    case "history":
      return indexHistory(value, sink);
    case "half":
      addId(value.held!.id!);
      return indexHeldKey(value.held!, sink);
    case "outboxBatch":
      return addId(value.id!);
    case "transactionStep":
      addId(value.id!);
      return add(sink, terms.notice(value.topicId), value.rankMs || value.timeMs, value.number);
    default:
  }
}

/** The first index entry of a record that has any. Searching for it finds the record. */
export function firstEntryOf(record: Buffer): { term: Term; rank: Rank } {
  let first: { term: Term; rank: Rank } | undefined;
  indexRecord(record, {
    add: (high, low, major, minor) => void (first ??= { term: { high, low }, rank: { major, minor } }),
  });
  return first!;
}
