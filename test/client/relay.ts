import type { DescMethod, DescService } from "@bufbuild/protobuf";
import { onTestFinished } from "vitest";
import { Admin } from "../../gen/gantry/v1/admin_pb.js";
import { Consumer, SettleRequestSchema, SettleResponseSchema } from "../../gen/gantry/v1/consumer_pb.js";
import { NameServer } from "../../gen/gantry/v1/name_server_pb.js";
import { Producer, SendStreamResponseSchema } from "../../gen/gantry/v1/producer_pb.js";
import { errorToProto } from "../../src/common/model/encoding/error-proto.js";
import { GantryError } from "../../src/common/model/errors.js";
import { silentLogger } from "../../src/common/util/logger.js";
import { type Channel, openChannel } from "../../src/common/rpc/client/channel.js";
import { decode, encode } from "../../src/common/rpc/codec.js";
import { Listener } from "../../src/common/rpc/server/listener.js";
import { RpcServer } from "../../src/common/rpc/server/rpc-server.js";
import type { CallInfo, DuplexStream, ServerStream } from "../../src/common/rpc/server/server-stream.js";

// Hooks look into whichever message the method has.
// eslint-disable-next-line @typescript-eslint/no-explicit-any
type AnyMessage = any;

/** Stands before a real server and passes every call on, so that a test can see, refuse, delay or alter one. */
export class Relay {
  readonly calls: { name: string; request: AnyMessage; call: CallInfo }[] = [];
  /** Throw a GantryError to refuse a call or a batch. */
  onRequest: (name: string, request: AnyMessage) => unknown = () => undefined;
  /** May alter a response, or hold it and those behind it. */
  onResponse: (name: string, response: AnyMessage) => unknown = () => undefined;
  private readonly server: RpcServer;
  private readonly channel: Channel;

  private constructor(
    listener: Listener,
    target: string,
    readonly address = listener.address,
  ) {
    this.channel = openChannel(target);
    const services = [Producer, Consumer, Admin, NameServer].map((service: DescService) => ({
      service,
      handlers: Object.fromEntries(service.methods.map((method) => [method.localName, this.handler(method)])),
    }));
    this.server = new RpcServer(listener, services, silentLogger);
  }

  static async start(target: string): Promise<Relay> {
    const relay = new Relay(await Listener.bind("127.0.0.1:0"), target);
    onTestFinished(() => relay.close());
    return relay;
  }

  requests(name: string): AnyMessage[] {
    return this.calls.filter((call) => call.name === name).map((call) => call.request);
  }

  async close(): Promise<void> {
    const closing = this.server.close();
    this.channel.close();
    await closing;
  }

  private see(method: DescMethod, request: AnyMessage, call: CallInfo): unknown {
    this.calls.push({ name: method.name, request, call });
    return this.onRequest(method.name, request);
  }

  private async answer(method: DescMethod, bytes: Buffer): Promise<Buffer> {
    const response = decode(method.output, bytes);
    await this.onResponse(method.name, response);
    return encode(method.output, response);
  }

  private handler(method: DescMethod): unknown {
    if (method === Consumer.method.settle) return (stream: DuplexStream) => this.relaySettlements(stream);
    if (method.methodKind === "bidi_streaming") return (stream: DuplexStream) => this.relayBatches(method, stream);
    if (method.methodKind === "server_streaming") {
      return (request: AnyMessage, stream: ServerStream) => this.relayStream(method, request, stream);
    }
    return {
      raw: async (request: Buffer, call: CallInfo) => {
        await this.see(method, decode(method.input, request), call);
        return this.answer(method, await this.channel.unaryRaw(method, request));
      },
    };
  }

  private async relayStream(method: DescMethod, request: AnyMessage, stream: ServerStream): Promise<void> {
    await this.see(method, request, stream);
    let tail = Promise.resolve();
    const fail = (error: unknown) => stream.end(GantryError.from(error));
    const upstream = this.channel.serverStreamRaw(method, encode(method.input, request), {
      message: (bytes) =>
        void (tail = tail.then(async () => stream.write(await this.answer(method, bytes))).catch(fail)),
      end: (error) => void tail.then(() => stream.end(error)),
    });
    stream.onClose(() => upstream.cancel());
  }

  /** Hooks see the stream open as "Settle", and each settlement under the name of its unary call. */
  private relaySettlements(stream: DuplexStream): void {
    this.see(Consumer.method.settle, {}, stream);
    const upstream = this.channel.duplexRaw(Consumer.method.settle, {
      message: (bytes) => stream.write(bytes),
      end: (error) => stream.end(error),
    });
    stream.receive({
      message: (bytes) => {
        for (const settlement of decode(SettleRequestSchema, bytes).settlements) {
          try {
            this.see(Consumer.method[settlement.action.case!], settlement.action.value, stream);
            upstream.write(encode(SettleRequestSchema, { settlements: [settlement] }));
          } catch (caught) {
            const error = errorToProto(GantryError.from(caught));
            stream.write(encode(SettleResponseSchema, { results: [{ id: settlement.id, error }] }));
          }
        }
      },
      end: () => upstream.end(),
    });
    stream.onClose(() => upstream.cancel());
  }

  private relayBatches(method: DescMethod, stream: DuplexStream): void {
    const awaited: ((bytes: Buffer) => void)[] = [];
    let tail = Promise.resolve();
    const upstream = this.channel.duplexRaw(method, {
      message: (bytes) => awaited.shift()!(bytes),
      end: (error) => stream.end(error),
    });
    const pass = async (bytes: Buffer): Promise<Buffer> => {
      try {
        this.see(method, decode(method.input, bytes), stream);
      } catch (caught) {
        return encode(SendStreamResponseSchema, { error: errorToProto(GantryError.from(caught)) });
      }
      upstream.write(bytes);
      return new Promise((resolve) => awaited.push(resolve));
    };
    stream.receive({
      message: (bytes) => {
        const response = pass(bytes);
        tail = tail
          .then(async () => stream.write(await this.answer(method, await response)))
          .catch((error) => stream.end(GantryError.from(error)));
      },
      end: () => upstream.end(),
    });
    stream.onClose(() => upstream.cancel());
  }
}
