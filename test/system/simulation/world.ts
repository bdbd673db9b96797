// Simulated time. Everything that happens is an event in one queue, and the seed decides its order.
import crypto from "node:crypto";
import { syncBuiltinESMExports } from "node:module";
import type { Clock, Timer } from "../../../src/common/util/clock.js";
import { seededRandom } from "../../support/simulated-disk.js";

const WALL_START_MS = Date.UTC(2030, 0, 1);
/** More than this at one moment is a loop that never lets time pass. */
const EVENTS_AT_ONCE_MAX = 100_000;
const EVENTS_PER_TURN = 5000;

class Event implements Timer {
  constructor(
    readonly atMs: number,
    readonly number: number,
    public action: (() => void) | undefined,
  ) {}

  cancel(): void {
    this.action = undefined;
  }

  precedes(other: Event): boolean {
    return this.atMs < other.atMs || (this.atMs === other.atMs && this.number < other.number);
  }
}

export class World {
  nowMs = 0;
  /** A hash of when each event ran and of all that was noted. */
  fingerprint = 0;
  readonly random: () => number;
  private readonly heap: Event[] = [];
  private eventCount = 0;
  private abort: (error: unknown) => void = () => undefined;

  constructor(
    readonly seed: number,
    private readonly print?: (line: string) => void,
  ) {
    this.random = seededRandom(seed);
  }

  /** How far every wall clock has been set ahead, or back. */
  wallStepMs = 0;

  get wallMs(): number {
    return WALL_START_MS + this.wallStepMs + Math.floor(this.nowMs);
  }

  between(low: number, high: number): number {
    return low + this.random() * (high - low);
  }

  /** A whole number from `low` to `high`, both included. */
  integer(low: number, high: number): number {
    return Math.floor(this.between(low, high + 1));
  }

  chance(probability: number): boolean {
    return this.random() < probability;
  }

  pick<T>(items: readonly T[]): T {
    return items[this.integer(0, items.length - 1)]!;
  }

  /** Mostly about `typicalMs`, and now and then many times that. */
  latency(typicalMs: number): number {
    return typicalMs * this.between(0.2, 1.8) * (this.chance(0.02) ? 20 : 1);
  }

  note(text: string, details?: unknown): void {
    for (let at = 0; at < text.length; at++) this.mix(text.charCodeAt(at));
    this.print?.(`${this.nowMs.toFixed(1).padStart(9)} ${text} ${details ? JSON.stringify(details, plain) : ""}`);
  }

  mix(value: number): void {
    this.fingerprint = Math.imul(this.fingerprint ^ value, 0x01000193) >>> 0;
  }

  after(delayMs: number, action: () => void): Timer {
    const { heap } = this;
    const event = new Event(this.nowMs + Math.max(0, delayMs), this.eventCount++, action);
    let at = heap.length;
    for (; at > 0 && event.precedes(heap[(at - 1) >> 1]!); at = (at - 1) >> 1) heap[at] = heap[(at - 1) >> 1]!;
    return (heap[at] = event);
  }

  sleep(delayMs: number): Promise<void> {
    return new Promise((resolve) => this.after(delayMs, resolve));
  }

  async until(what: string | (() => string), holds: () => unknown, limitMs = 30_000, everyMs = 10): Promise<void> {
    for (const dueMs = this.nowMs + limitMs; !holds(); await this.sleep(everyMs)) {
      if (this.nowMs > dueMs) throw new Error(`Waited ${limitMs} ms for ${typeof what === "string" ? what : what()}`);
    }
  }

  /** Ends the run. */
  fail(error: unknown): void {
    this.abort(error);
  }

  /** Starts work that nobody waits for. Its failure ends the run. */
  spawn(work: Promise<unknown>): void {
    work.catch((error) => this.fail(error));
  }

  /** Runs events until `story` settles. One world at a time, since it also seeds the product's random ids. */
  async run<T>(story: () => Promise<T>): Promise<T> {
    const restore = seedRandomBytes(this.seed);
    let over = false;
    let sameMoment = 0;
    let count = 0;
    // A tick that a microtask asks for runs once no microtask is left, so each event's promises finish before the next.
    const next = () => (++count % EVENTS_PER_TURN === 0 ? setImmediate(step) : process.nextTick(step));
    const step = () => {
      if (over) return;
      try {
        const event = this.takeEvent();
        sameMoment = event.atMs === this.nowMs ? sameMoment + 1 : 0;
        if (sameMoment > EVENTS_AT_ONCE_MAX) throw new Error("Time stands still.");
        this.nowMs = event.atMs;
        this.mix(event.atMs * 1024);
        event.action!();
      } catch (error) {
        this.fail(error);
      }
      void RESOLVED.then(next);
    };
    try {
      return await new Promise<T>((resolve, reject) => {
        this.abort = reject;
        story().then(resolve, reject);
        void RESOLVED.then(next);
      });
    } finally {
      over = true;
      await new Promise((resolve) => setImmediate(resolve));
      restore();
    }
  }

  private takeEvent(): Event {
    for (const { heap } = this; heap.length > 0;) {
      const first = heap[0]!;
      const last = heap.pop()!;
      let at = 0;
      for (let child = 1; child < heap.length; at = child, child = 2 * at + 1) {
        if (heap[child + 1]?.precedes(heap[child]!)) child++;
        if (!heap[child]!.precedes(last)) break;
        heap[at] = heap[child]!;
      }
      if (heap.length > 0) heap[at] = last;
      if (first.action) return first;
    }
    throw new Error("Nothing more will happen.");
  }
}

const RESOLVED = Promise.resolve();

function plain(_: string, value: unknown): unknown {
  if (value instanceof Error) return value.message;
  return typeof value === "bigint" ? Number(value) : value;
}

function seedRandomBytes(seed: number): () => void {
  const { randomBytes } = crypto;
  const random = seededRandom(~seed);
  crypto.randomBytes = (size: number) => Buffer.from(Array.from({ length: size }, () => random() * 256));
  syncBuiltinESMExports();
  return () => {
    crypto.randomBytes = randomBytes;
    syncBuiltinESMExports();
  };
}

/** One run of a program, and its clock. Its events wait while it is frozen, and never come once it is dead. */
export class Process implements Clock {
  alive = true;
  readonly onDeath = new Set<() => void>();
  private backlog: (() => void)[] | undefined;

  constructor(private readonly world: World) {}

  get frozen(): boolean {
    return this.backlog !== undefined;
  }

  monotonicMs(): number {
    return this.world.nowMs;
  }

  wallMs(): number {
    return this.world.wallMs;
  }

  /** Whole milliseconds, as Node's timers are. */
  after(delayMs: number, action: () => void): Timer {
    return this.schedule(Math.ceil(delayMs), action);
  }

  schedule(delayMs: number, action: () => void): Timer {
    let cancelled = false;
    const fire = () => {
      if (cancelled || !this.alive) return;
      if (this.backlog) this.backlog.push(fire);
      else action();
    };
    const timer = this.world.after(delayMs, fire);
    return {
      cancel: () => {
        cancelled = true;
        timer.cancel();
      },
    };
  }

  freeze(): void {
    this.backlog ??= [];
  }

  thaw(): void {
    for (const fire of this.backlog ?? []) this.world.after(0, fire);
    this.backlog = undefined;
  }

  die(): void {
    this.alive = false;
    for (const mourn of [...this.onDeath]) mourn();
  }
}
