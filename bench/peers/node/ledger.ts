import { Payloads } from "../../../src/cli/commands/bench/payloads.js";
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
    this.payloads = new Payloads(settings.bodyBytes);
    this.latestOfKey = new Int32Array(settings.keys);
  }

  beginStep(): void {
    this.backlogEnd = this.sent;
    this.backlogLeft = this.sent - this.received;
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

  receive(body: Uint8Array): void {
    const number = this.payloads.numberOf(body);
    if (number < 0 || number >= this.sent) fail("A body came back that was never sent.");
    if (number >= this.seen.length) this.seen = Buffer.concat([this.seen], 2 * this.sent);
    if (this.seen[number]) return void this.redelivered++;
    this.seen[number] = 1;
    this.firstMs ||= performance.now();
    const { keys } = this.settings;
    if (keys > 0) {
      if (number < (this.latestOfKey[number % keys] ?? 0)) fail("A key's messages came out of order.");
      this.latestOfKey[number % keys] = number;
    }
    if (number >= this.firstPaced) this.latenciesUs.push(Math.round((performance.now() - this.dueMs(number)) * 1000));
    if (number < this.backlogEnd && --this.backlogLeft === 0) this.backlogDoneMs = performance.now();
    this.received++;
  }
}
