// FUZZ_SCALE multiplies the number of cases, and FUZZ_SEED is the first case's seed. A failure names its seed.
import { Worker } from "node:worker_threads";
import { onTestFinished, test } from "vitest";
import { seededRandom } from "../../support/simulated-disk.js";

const SCALE = Number(process.env.FUZZ_SCALE ?? (import.meta.env.MODE === "fuzz" ? 50 : 1));
const FIRST_SEED = Number(process.env.FUZZ_SEED ?? 1);
const CASE_MS_MAX = 60_000;
const GROWTH_BYTES_MAX = 256 * 2 ** 20;

export class Dice {
  private readonly random: () => number;

  constructor(seed: number) {
    this.random = seededRandom(seed);
  }

  below(end: number): number {
    return Math.floor(this.random() * end);
  }

  pick<Item>(items: readonly Item[]): Item {
    return items[this.below(items.length)];
  }

  bytes(count: number): Buffer {
    return Buffer.from(Array.from({ length: count }, () => this.below(256)));
  }
}

/** A loop that never yields would stop the test's own timeout too, so another thread names the case and ends it. */
const WATCHDOG = `
  const { parentPort, workerData: { title, limitMs } } = require("node:worker_threads");
  let timer;
  parentPort.on("message", (seed) => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      require("node:fs").writeSync(2, "FUZZ_SEED=" + seed + " hangs: " + title + "\\n");
      process.kill(process.pid, "SIGKILL");
    }, limitMs);
  });`;

/** Runs `cases` times, each with dice of its own, and the seeds that once `failed`. None may grow the process much. */
export function fuzz(title: string, cases: number, run: (dice: Dice) => unknown, failed: number[] = []): void {
  test(title, { timeout: 0 }, async () => {
    const watchdog = new Worker(WATCHDOG, { eval: true, workerData: { title, limitMs: CASE_MS_MAX } });
    onTestFinished(async () => void (await watchdog.terminate()));
    const seeds = Array.from({ length: Math.ceil(cases * SCALE) }, (_, index) => FIRST_SEED + index);
    for (const seed of new Set([...failed, ...seeds])) {
      watchdog.postMessage(seed);
      const before = process.memoryUsage.rss();
      try {
        await run(new Dice(seed));
        const growthBytes = process.memoryUsage.rss() - before;
        if (growthBytes >= GROWTH_BYTES_MAX) throw new Error(`The process grew by ${growthBytes} bytes.`);
      } catch (cause) {
        throw new Error(`FUZZ_SEED=${seed}: ${(cause as Error).message}`, { cause });
      }
    }
  });
}

/** Throws unless an error's text is short, and safe to print. */
export function checkErrorText(text: string): void {
  if (text.length >= 1000 || /\p{Cc}/u.test(text)) throw new Error(`Unfit as an error: ${JSON.stringify(text)}`);
}

function double(value: number): Buffer {
  return Buffer.from(Float64Array.of(value).buffer);
}

const EXTREMES = [
  ...[
    "00",
    "ff",
    "7f",
    "80",
    "ffff",
    "00000000",
    "ffffffff",
    "ffffff7f",
    "ffffffff0f",
    "ffffffffffffffff",
    "0000000000000000",
  ].map((hex) => Buffer.from(hex, "hex")),
  ...[NaN, Infinity, -1, 0.5, 2 ** 48, 2 ** 53, 1e300].map(double),
];

/** Changes a few bytes in place. */
export function scramble(dice: Dice, bytes: Uint8Array): void {
  for (let count = 1 + dice.below(3); count > 0 && bytes.length > 0; count--) {
    // Lengths and counts tend to come first.
    const at = dice.below(dice.pick([bytes.length, bytes.length, Math.min(bytes.length, 64)]));
    const from = dice.below(bytes.length);
    const patch = dice.pick([
      () => Buffer.of(bytes[at] ^ (1 << dice.below(8))),
      () => Buffer.of(bytes[at] + dice.pick([1, 255])),
      () => dice.pick(EXTREMES),
      () => dice.pick(EXTREMES),
      () => dice.bytes(1 + dice.below(16)),
      () => Buffer.from(bytes.subarray(from, from + 1 + dice.below(64))),
    ])();
    bytes.set(patch.subarray(0, bytes.length - at), at);
  }
}

/** A changed copy, which may also be shorter or longer. */
export function mutate(dice: Dice, original: Uint8Array): Buffer {
  const bytes = Buffer.from(original);
  const at = dice.below(bytes.length);
  const way = dice.below(8);
  if (way === 0) return bytes.subarray(0, at);
  if (way === 1) return Buffer.concat([bytes.subarray(0, at), dice.bytes(1 + dice.below(40)), bytes.subarray(at)]);
  scramble(dice, bytes);
  return bytes;
}
