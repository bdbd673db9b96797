// Calls the gateway through RocketMQ's own .proto files, for what the official clients cannot be made to send.
import { createHmac } from "node:crypto";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { type CallOptions, credentials, Client, Metadata, type ServiceDefinition } from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const PACKAGE = dirname(createRequire(import.meta.url).resolve("rocketmq-client-nodejs/package.json"));

export const OFFICIAL = loadSync("apache/rocketmq/v2/service.proto", {
  includeDirs: [join(PACKAGE, "proto")],
  enums: String,
  longs: Number,
});
export const SERVICE = OFFICIAL["apache.rocketmq.v2.MessagingService"] as ServiceDefinition;

// eslint-disable-next-line @typescript-eslint/no-explicit-any
export type Loose = any;

/** The headers of a client with this access key. */
export function signed({ key, secret }: { key: string; secret: string }) {
  const date = "20200101T000000Z";
  const signature = createHmac("sha1", secret).update(date).digest("hex");
  const authorization = `MQv2-HMAC-SHA1 Credential=${key}, SignedHeaders=x-mq-date-time, Signature=${signature}`;
  return { authorization, "x-mq-date-time": date };
}

export class RawClient {
  private readonly client: Client;
  private readonly metadata = new Metadata();

  constructor(address: string, headers: Record<string, string> = {}) {
    this.client = new Client(address, credentials.createInsecure(), { "grpc.use_local_subchannel_pool": 1 });
    for (const [name, value] of Object.entries({ "x-mq-client-id": "raw@1", ...headers })) {
      this.metadata.set(name, value);
    }
  }

  call(method: string, request: object): Promise<Loose> {
    const { path, requestSerialize, responseDeserialize } = SERVICE[method]!;
    return new Promise((resolve, reject) => {
      this.client.makeUnaryRequest(
        path,
        requestSerialize,
        responseDeserialize,
        request,
        this.metadata,
        (error, reply) => (error ? reject(error) : resolve(reply)),
      );
    });
  }

  stream(method: string, request: object, options: CallOptions = {}) {
    const { path, requestSerialize, responseDeserialize } = SERVICE[method]!;
    return this.client.makeServerStreamRequest(
      path,
      requestSerialize,
      responseDeserialize,
      request,
      this.metadata,
      options,
    );
  }

  /** Resolves with the stream and the server's first frame. */
  async telemetry(settings: object) {
    const { path, requestSerialize, responseDeserialize } = SERVICE.Telemetry!;
    const stream = this.client.makeBidiStreamRequest(path, requestSerialize, responseDeserialize, this.metadata);
    const frames: Loose[] = [];
    stream.on("error", () => undefined).on("data", (frame) => frames.push(frame));
    stream.write({ settings });
    await new Promise((resolve) => stream.once("data", resolve));
    return { stream, frames };
  }

  send(topic: string, messageId: string, system: object = {}, fields: object = {}) {
    const message = { topic: { name: topic }, body: Buffer.from(messageId), ...fields };
    return this.call("SendMessage", { messages: [{ ...message, systemProperties: { messageId, ...system } }] });
  }

  async receive(topic: string, fields: object = {}, options: CallOptions = {}) {
    const request = { group: { name: "workers" }, messageQueue: { topic: { name: topic } }, batchSize: 16 };
    const times = { invisibleDuration: { seconds: 600 }, longPollingTimeout: { seconds: 30 } };
    const frames: Loose[] = await this.stream("ReceiveMessage", { ...request, ...times, ...fields }, options).toArray();
    const status = frames.find((frame) => frame.status).status;
    const messages = frames.flatMap(({ message }) => (message ? [{ ...message, ...message.systemProperties }] : []));
    return { status, messages: messages as Loose[] };
  }

  ack(...messages: { receiptHandle: string }[]) {
    return this.call("AckMessage", { entries: messages.map(({ receiptHandle }) => ({ receiptHandle })) });
  }

  close(): void {
    this.client.close();
  }
}
