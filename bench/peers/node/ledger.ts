import { type Payloads, RandomPayloads } from "../../../src/cli/commands/bench/payloads.js";
import { JsonPayloads } from "../../../src/cli/commands/bench/realistic.js";
import type { Settings } from "../workloads.js";

export function fail(problem: unknown): never {
  console.error(String(problem).replaceAll("\n", " "));
  process.exit(1);
}

/** Checks each body that comes back. */
export class Ledger {
  readonly payloads: Payloads;
  sent: number = 0;
  received: number = 0;
  backlogLeft: number = 0;
  /** When this step's first message came, and when the last of the backlog that it began with did. */
  firstMs: number = 0;
  backlogDoneMs: number = 0;
  redelivered: number = 0;
  latenciesUs: number[] = [];
  private readonly settings: Settings;
  private readonly latestOfKey: Int32Array;
  private seen: Uint8Array = new Uint8Array(0);
  private backlogEnd: number = 0;
  private firstPaced: number = Infinity;
  private pacedFromMs: number = 0;

  constructor(settings: Settings) {
    this.settings = settings;
    this.payloads = settings.bodies ? new JsonPayloads() : new RandomPayloads(settings.bodyBytes);
    this.latestOfKey = new Int32Array(settings.keys);
  }

  /** How many deliveries the messages sent so far should make. */
  get expected(): number {
    const { topics = 1, consumedTopics = topics, groups = 1 } = this.settings;
    return groups * (Math.floor(this.sent / topics) * consumedTopics + Math.min(this.sent % topics, consumedTopics));
  }

  /** New groups start from the first message. */
  rewind(): void {
    this.received = 0;
    this.seen.fill(0);
    this.latestOfKey.fill(0);
  }

  beginStep(): void {
    this.backlogEnd = this.sent;
    this.backlogLeft = this.expected - this.received;
    this.firstMs = this.redelivered = 0;
    this.firstPaced = Infinity;
    this.latenciesUs = [];
  }

  paceFrom(startMs: number): void {
    this.firstPaced = this.sent;
    this.pacedFromMs = startMs;
  }

  dueMs(number: number): number {
    return this.pacedFromMs + Math.floor(((number - this.firstPaced) * 1000) / this.settings.rate);
  }

  receive(body: Uint8Array, group: number = 0): void {
    const number = this.payloads.numberOf(body);
    if (number < 0 || number >= this.sent) fail("A body came back that was never sent.");
    const { keys, groups = 1 } = this.settings;
    const slot = number * groups + group;
    if (slot >= this.seen.length) this.seen = Buffer.concat([this.seen], 2 * this.sent * groups);
    if (this.seen[slot]) return void this.redelivered++;
    this.seen[slot] = 1;
    this.firstMs ||= performance.now();
    if (keys > 0) {
      if (number < (this.latestOfKey[number % keys] ?? 0)) fail("A key's messages came out of order.");
      this.latestOfKey[number % keys] = number;
    }
    if (number >= this.firstPaced) this.latenciesUs.push(Math.round((performance.now() - this.dueMs(number)) * 1000));
    if (number < this.backlogEnd && --this.backlogLeft === 0) this.backlogDoneMs = performance.now();
    this.received++;
  }
}
