import { type Client, type Delivery, GantryError, type OutgoingMessage, type Receipt } from "../../../client/index.js";
import { type Latency, summarizeLatency } from "./latency.js";
import type { Payloads } from "./payloads.js";

/** Beyond this many sends only some are timed, since reading the clock twice is a good part of what a send costs. */
const TIMED_SENDS_MAX = 50_000;
/** Longer than the default acknowledgement timeout, so that a redelivery can still come. */
const STALL_MS = 45_000;

export interface Rate {
  messages: number;
  seconds: number;
  perSecond: number;
}

interface Run {
  /** Of several topics, message n goes to topic n modulo their number. */
  topic: string | readonly string[];
  /** The messages are numbered from 0 to one below this. */
  count: number;
  signal?: AbortSignal;
}

export interface SendRun extends Run {
  /** How many sends are unanswered at a time. */
  inFlight: number;
  messageOf(number: number): OutgoingMessage;
  onReceipt?(number: number, receipt: Receipt): void;
}

export interface ConsumeRun extends Run {
  group: string;
  payloads: Payloads;
  concurrency: number;
  /** If set, message n belongs to sequence n modulo this, and each sequence must arrive in order. */
  sequences?: number;
}

export interface EndToEndRun extends Run {
  topic: string;
  group: string;
  payloads: Payloads;
}

function rateOf(messages: number, startedMs: number): Rate {
  const seconds = (performance.now() - startedMs) / 1000;
  return { messages, seconds, perSecond: messages / seconds };
}

function mismatch(reason: string): GantryError {
  return new GantryError("DATA_DAMAGED", `What was consumed is not what was sent: ${reason}.`, {
    hint: "Unless something else used the benchmark's topic, this is a bug in Gantry: please report it.",
  });
}

/** Settles as `work` does, unless the signal aborts or `progress` stands still. */
async function watch<T>(work: Promise<T>, run: Run, progress: () => number): Promise<T> {
  let stop = (): void => undefined;
  const interrupted = new Promise<never>((_resolve, reject: (error: unknown) => void): void => {
    let before = -1;
    const timer = setInterval((): void => {
      if (progress() === before) {
        const reason = `The benchmark stalled after ${before} of ${run.count} messages.`;
        reject(new GantryError("TIMEOUT", reason, { hint: "Look at the server's log." }));
      }
      before = progress();
    }, STALL_MS);
    const onAbort = (): void => reject(run.signal?.reason);
    if (run.signal?.aborted) onAbort();
    run.signal?.addEventListener("abort", onAbort);
    stop = (): void => {
      clearInterval(timer);
      run.signal?.removeEventListener("abort", onAbort);
    };
  });
  try {
    return await Promise.race([work, interrupted]);
  } finally {
    stop();
  }
}

/** One `send` call for each message. Latency runs from the call to its receipt. */
export async function measureSend(client: Client, run: SendRun): Promise<Rate & { latency: Latency }> {
  const { count } = run;
  const topics = [run.topic].flat();
  const producer = client.producer();
  // Odd, so that the timed sends do not keep one place in a batch.
  const stride = Math.ceil(count / TIMED_SENDS_MAX) | 1;
  const samplesMs: number[] = [];
  let sent = 0;
  let confirmed = 0;
  const startedMs = performance.now();
  const lane = async (): Promise<void> => {
    while (sent < count) {
      const number = sent++;
      const sentMs = number % stride === 0 ? performance.now() : undefined;
      const receipt = await producer.send(topics[number % topics.length] as string, run.messageOf(number));
      if (sentMs !== undefined) samplesMs.push(performance.now() - sentMs);
      run.onReceipt?.(number, receipt);
      confirmed++;
    }
  };
  try {
    await watch(Promise.all(Array.from({ length: Math.min(run.inFlight, count) }, lane)), run, () => confirmed);
    return { ...rateOf(count, startedMs), latency: summarizeLatency(samplesMs) };
  } finally {
    sent = count;
    await producer.close();
  }
}

/** Drains a backlog, comparing every byte. The time runs until the last acknowledgement is stored. */
export async function measureConsume(client: Client, run: ConsumeRun): Promise<Rate & { redelivered: number }> {
  const { group, count, payloads, concurrency, sequences = 0 } = run;
  const topics = [run.topic].flat();
  const seen = new Uint8Array(count);
  const latest = new Float64Array(sequences).fill(-1);
  let distinct = 0;
  let redelivered = 0;
  let finish: (problem?: string) => void;
  const finished = new Promise<string | undefined>((resolve): void => void (finish = resolve));

  const startedMs = performance.now();
  const check = (message: Delivery): void => {
    const number = payloads.numberOf(message.body);
    if (number < 0 || number >= count) return finish(`the message ${message.id} has another body`);
    if (seen[number]) return void redelivered++;
    seen[number] = 1;
    if (sequences > 0) {
      if (number < (latest[number % sequences] ?? 0)) return finish(`the message ${message.id} came out of order`);
      latest[number % sequences] = number;
    }
    if (++distinct === count) finish();
  };
  const consumers = topics.map((topic: string) => client.consume({ topic, group, concurrency }, check));
  try {
    const problem = await watch(
      Promise.race([finished, ...consumers.map(({ closed }) => closed)]),
      run,
      () => distinct,
    );
    if (problem) throw mismatch(problem);
  } finally {
    await Promise.all(consumers.map((consumer) => consumer.close()));
  }
  const rate = rateOf(count, startedMs);

  const groups = await Promise.all(topics.map((topic: string) => client.admin.describeGroup({ name: group, topic })));
  const queues = groups.flatMap(({ status }) => status.queues);
  const stored = queues.reduce((sum: number, { nextOffset }): number => sum + nextOffset, 0);
  if (stored !== count) throw mismatch(`${count} messages were sent, and ${stored} stored`);
  const unsettled = queues.find(({ offset, nextOffset }): boolean => offset !== nextOffset);
  if (unsettled) throw mismatch(`offset ${unsettled.offset} of queue ${unsettled.queue} is not acknowledged`);
  return { ...rate, redelivered };
}

/** Sends each message once the one before has reached a waiting member. Latency runs from the call to the handler. */
export async function measureEndToEnd(client: Client, run: EndToEndRun): Promise<Latency> {
  const { topic, group, count, payloads } = run;
  const producer = client.producer();
  const samplesMs: number[] = [];
  let onArrival: (number: number) => void = (): void => undefined;
  const consumer = client.consume({ topic, group }, (message: Delivery): void => {
    onArrival(payloads.numberOf(message.body));
  });
  const sendAll = async (): Promise<void> => {
    await consumer.ready;
    for (let number = 0; number < count; number++) {
      const sentMs = performance.now();
      const arrival = new Promise<void>((resolve, reject): void => {
        onArrival = (arrived: number): void => {
          if (arrived < 0) reject(mismatch("a message has another body"));
          if (arrived === number && samplesMs.length === number) samplesMs.push(performance.now() - sentMs);
          if (arrived === number) resolve();
        };
      });
      await Promise.all([producer.send(topic, { body: payloads.bodyOf(number) }), arrival]);
    }
  };
  try {
    await watch(Promise.race([sendAll(), consumer.closed]), run, () => samplesMs.length);
    return summarizeLatency(samplesMs);
  } finally {
    await Promise.all([consumer.close(), producer.close()]);
  }
}
