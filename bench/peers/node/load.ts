// The steps of ../driver.ts, for any Node client.
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { type Outcome, parseWords, type Step } from "../driver.js";
import type { Settings } from "../workloads.js";
import { fail, Ledger } from "./ledger.js";

const PROBES = 64;

export interface Connection {
  /** The body is valid only during the call. An unkeyed message has the key -1. */
  send(body: Buffer, key: number, number: number): Promise<unknown>;
  /** For the setting `batch`. */
  sendBatch?(bodies: Buffer[], firstNumber: number): Promise<unknown>;
  close(): Promise<unknown>;
}

export interface Client {
  createTopic(settings: Settings): Promise<void>;
  connect(settings: Settings): Promise<Connection>;
  /** Creates new groups, which the next `subscribe` uses. */
  prepare?(settings: Settings, ledger: Ledger): Promise<void>;
  /** The result stops consuming, and resolves once all that was received is acknowledged. */
  subscribe(settings: Settings, ledger: Ledger): Promise<() => Promise<void>>;
}

class Load {
  readonly connections: Connection[];
  private readonly client: Client;
  private readonly settings: Settings;
  private readonly ledger: Ledger;

  constructor(client: Client, settings: Settings, connections: Connection[]) {
    this.client = client;
    this.settings = settings;
    this.connections = connections;
    this.ledger = new Ledger(settings);
  }

  async prepare(): Promise<void> {
    this.ledger.rewind();
    await this.client.prepare?.(this.settings, this.ledger);
  }

  /** Timed from the first delivery. If time runs out, the last acknowledgements are not waited for. */
  async replay(ms: number): Promise<Outcome> {
    const { ledger } = this;
    ledger.beginStep();
    const settle = await this.client.subscribe(this.settings, ledger);
    const isInTime = (): boolean => ledger.firstMs === 0 || performance.now() - ledger.firstMs < ms;
    while (ledger.received < ledger.expected && isInTime()) await sleep(1);
    const [messages, stoppedMs] = [ledger.received, performance.now()];
    const isCutShort = messages < ledger.expected;
    await settle();
    const seconds = ((isCutShort ? stoppedMs : performance.now()) - ledger.firstMs) / 1000;
    return { messages, seconds, isCutShort, redelivered: ledger.redelivered, latenciesUs: [] };
  }

  async step(name: Step, ms: number, messagesMax: number): Promise<Outcome> {
    const { ledger, settings } = this;
    ledger.beginStep();
    const backlog = ledger.backlogLeft;
    const settle = name === "send" ? undefined : await this.client.subscribe(settings, ledger);
    if (name === "both") {
      const end = ledger.sent + PROBES;
      await this.send(() => ledger.sent < end, false);
      await this.allReceived();
    }

    const [first, startMs] = [ledger.sent, performance.now()];
    const paced = settings.rate > 0 && settle !== undefined;
    if (paced) ledger.paceFrom(startMs);
    if (name === "catch-up") await this.send(() => ledger.backlogLeft > 0, paced);
    else if (paced) await this.send(() => ledger.sent - first < (settings.rate * ms) / 1000, true);
    else if (name !== "consume") {
      let inTime = true;
      const timer = setTimeout(() => (inTime = false), ms);
      await this.send(() => inTime && ledger.sent - first < messagesMax, false);
      clearTimeout(timer);
    }
    if (settle) await this.allReceived().then(settle);

    const endMs = name === "catch-up" ? ledger.backlogDoneMs : performance.now();
    const drains = name === "consume" || name === "catch-up";
    return {
      messages: drains ? backlog : ledger.sent - first,
      seconds: (endMs - (drains ? ledger.firstMs : startMs)) / 1000,
      redelivered: ledger.redelivered,
      latenciesUs: ledger.latenciesUs,
    };
  }

  private async allReceived(): Promise<void> {
    while (this.ledger.received < this.ledger.expected) await sleep(1);
  }

  /** Resolves once every send is acknowledged. */
  private async send(more: () => boolean, paced: boolean): Promise<void> {
    const { ledger } = this;
    const { keys, inFlight, connections, batch = 1 } = this.settings;
    const window = Math.max(1, Math.floor(inFlight / connections / batch));
    const sendNext = (connection: Connection): Promise<unknown> => {
      const number = ledger.sent;
      ledger.sent += batch;
      if (batch === 1) return connection.send(ledger.payloads.bodyOf(number), keys > 0 ? number % keys : -1, number);
      const bodies: Buffer[] = [];
      while (bodies.length < batch) bodies.push(ledger.payloads.bodyOf(number + bodies.length));
      return connection.sendBatch!(bodies, number);
    };
    const sendAll = (connection: Connection): Promise<void> =>
      new Promise((resolve) => {
        let unanswered = 0;
        let timer: NodeJS.Timeout | undefined;
        const answered = (): void => {
          unanswered--;
          if (!timer) fill();
        };
        const fill = (): void => {
          timer = undefined;
          for (; unanswered < window && more(); unanswered++) {
            if (paced && ledger.dueMs(ledger.sent) > performance.now()) return void (timer = setTimeout(fill, 1));
            sendNext(connection).then(answered, fail);
          }
          if (unanswered === 0) resolve();
        };
        fill();
      });
    await Promise.all(this.connections.map(sendAll));
  }
}

async function open(client: Client, words: string[]): Promise<Load> {
  const settings = parseWords<Settings>(words);
  await client.createTopic(settings);
  const connections = await Promise.all(Array.from({ length: settings.connections }, () => client.connect(settings)));
  return new Load(client, settings, connections);
}

export async function serve(client: Client): Promise<void> {
  process.on("uncaughtException", fail);
  let load: Load | undefined;
  for await (const line of createInterface({ input: process.stdin })) {
    const [command, ...words] = line.split(" ");
    let reply: Outcome | undefined;
    if (command === "open") load = await open(client, words);
    else if (command === "close") await Promise.all(load?.connections.map((connection) => connection.close()) ?? []);
    else if (command === "prepare") await load?.prepare();
    else if (command === "replay") reply = await load?.replay(Number(words[0]));
    else reply = await load?.step(command as Step, Number(words[0]), Number(words[1]));
    console.log(JSON.stringify(reply ?? {}));
  }
  process.exit();
}
