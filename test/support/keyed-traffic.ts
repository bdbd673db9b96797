import { expect } from "vitest";
import type { Client } from "../../src/client/index.js";
import { PATIENT } from "../cluster/process-cluster.js";

const KEYS = 16;

/** Sends numbered messages under each of its keys until it is stopped. */
export class Traffic {
  readonly sent = Array.from({ length: KEYS }, (): string[] => []);
  private running = true;
  private readonly senders: Promise<unknown>;

  constructor(
    client: Client,
    private readonly topic: string,
  ) {
    const producer = client.producer();
    const send = async (bodies: string[], key: number) => {
      while (this.running) {
        await producer.send(topic, { body: String(bodies.length), orderKey: String(key) });
        bodies.push(String(bodies.length));
      }
    };
    this.senders = Promise.all(this.sent.map(send));
  }

  /** Resolves once every key has had more sends acknowledged. */
  async flows(): Promise<void> {
    const before = this.sent.map(({ length }) => length);
    const hasGrown = () => this.sent.every(({ length }, key) => length > before[key]! + 3);
    await Promise.race([this.senders, expect.poll(hasGrown, PATIENT).toBe(true)]);
  }

  async stop(): Promise<void> {
    this.running = false;
    await this.senders;
  }

  /** A new group gets each message once, in its key's order. */
  async expectStored(client: Client, group: string): Promise<void> {
    const got = this.sent.map((): string[] => []);
    const consumer = client.consume({ topic: this.topic, group }, (message) => {
      got[Number(message.orderKey)]!.push(message.text());
    });
    await expect.poll(() => got.flat().length, PATIENT).toBeGreaterThanOrEqual(this.sent.flat().length);
    await consumer.close();
    expect(got).toEqual(this.sent);
  }
}
