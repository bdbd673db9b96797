// NATS JetStream's Node client, set up as in ../go/nats.go. The arguments are the server's address and the package.json
// beside which the client is installed.
import { createRequire } from "node:module";
import { serve } from "./load.js";

const PREFETCH = 65_536;
const ACKNOWLEDGE_EVERY = 512;

/** What is used of the packages, which are no dependencies of this project. */
interface Socket {
  close(): Promise<void>;
}

interface JetStream {
  jetstream(
    this: void,
    socket: Socket,
    options?: object,
  ): {
    publish(subject: string, body: Uint8Array): Promise<unknown>;
    consumers: { get(stream: string, name: string): Promise<{ consume(options: object): Promise<{ stop(): void }> }> };
  };
  jetstreamManager(
    this: void,
    socket: Socket,
  ): Promise<{
    streams: { add(config: object): Promise<unknown> };
    consumers: { add(stream: string, config: object): Promise<unknown> };
  }>;
}

interface Message {
  data: Uint8Array;
  ack(): void;
  ackAck(): Promise<boolean>;
}

const [servers, manifest = ""] = process.argv.slice(2);
const load = createRequire(manifest);
const { jetstream, jetstreamManager } = load("@nats-io/jetstream") as JetStream;
const nats = load("@nats-io/transport-node") as { connect(options: object): Promise<Socket> };
const connect = (): Promise<Socket> => nats.connect({ servers, noAsyncTraces: true });
const shared = await connect();

await serve({
  async createTopic({ topic }) {
    const manager = await jetstreamManager(shared);
    await manager.streams.add({ name: topic, subjects: [`${topic}.*`], storage: "file" });
    await manager.consumers.add(topic, { durable_name: topic, ack_policy: "all", max_ack_pending: -1 });
  },

  async connect({ topic, queues }) {
    const socket = await connect();
    const jetStream = jetstream(socket, { timeout: 30_000 });
    return {
      send: (body, key) => jetStream.publish(`${topic}.${Math.max(0, key) % queues}`, Buffer.from(body)),
      close: () => socket.close(),
    };
  },

  async subscribe({ topic }, ledger) {
    let last: Message | undefined;
    let count = 0;
    const callback = (message: Message): void => {
      if (++count % ACKNOWLEDGE_EVERY === 0) last?.ack();
      last = message;
      ledger.receive(message.data);
    };
    const consumer = await jetstream(shared).consumers.get(topic, topic);
    const consuming = await consumer.consume({ max_messages: PREFETCH, callback });
    return async () => {
      consuming.stop();
      await last?.ackAck();
    };
  },
});
