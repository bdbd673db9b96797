/** What a handler emits. It is encoded at the call, and waits beside its message until that is acknowledged. */
import { named } from "../../common/model/check.js";
import { MessageEncoder } from "../../common/model/encoding/message-encoder.js";
import type { EncodedEntry } from "../../common/model/encoding/settle-frames.js";
import { checkLimit, MESSAGE_LIMITS } from "../../common/model/messages/message-rules.js";
import type { OutgoingMessage } from "../messages/types.js";
import { activeTracing } from "../tracing.js";

const SLAB_BYTES = 256 * 1024;

const encoder = new MessageEncoder();
const checkTopic = named("topic");
let checkedTopic: string | undefined;
/** Messages lie side by side, so that a request is a few long copies. */
let slab = Buffer.alloc(0);
let slabUsed = 0;

export interface EmittedEntry extends EncodedEntry {
  readonly topic: string;
}

/** The messages of one delivery. They go in one request, and so keep within its limits. */
export class Emitted {
  readonly entries: EmittedEntry[] = [];
  bytes: number = 0;

  /** Throws the reason, and adds nothing, if the broker would refuse the message. */
  add(topic: string, message: OutgoingMessage): void {
    const { entries } = this;
    if (checkedTopic === undefined || topic !== checkedTopic) checkTopic(topic, "The topic");
    checkedTopic = topic;
    encoder.load(activeTracing()?.withActiveContext(message) ?? message);
    const size = encoder.entryBytes;
    checkLimit(MESSAGE_LIMITS.emittedMessages, entries.length + 1, "What one message emits");
    checkLimit(MESSAGE_LIMITS.atomicBytes, this.bytes + size, "What one message emits");
    if (entries.length >= MESSAGE_LIMITS.atomicTopics.max && !entries.some((entry) => entry.topic === topic))
      checkLimit(MESSAGE_LIMITS.atomicTopics, this.topics().add(topic).size, "What one message emits");
    if (slabUsed + size > slab.length) {
      slab = Buffer.allocUnsafeSlow(Math.max(size, SLAB_BYTES));
      slabUsed = 0;
    }
    encoder.write(slab, slabUsed);
    entries.push({ topic, bytes: slab, start: slabUsed, end: (slabUsed += size) });
    this.bytes += size;
  }

  topics(): Set<string> {
    return new Set(this.entries.map(({ topic }) => topic));
  }
}
