// A client as users generate one: grpc-js with its default options, and the generated types. Nothing of the SDK.
import {
  create,
  type DescMessage,
  type DescMethod,
  type DescService,
  fromBinary,
  type MessageInitShape,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";
import { anyUnpack } from "@bufbuild/protobuf/wkt";
import { Client, credentials, type ServiceError, status } from "@grpc/grpc-js";
import { Admin } from "../../gen/gantry/v1/admin_pb.js";
import { Consumer } from "../../gen/gantry/v1/consumer_pb.js";
import { ErrorSchema } from "../../gen/gantry/v1/error_pb.js";
import { NameServer } from "../../gen/gantry/v1/name_server_pb.js";
import { Producer } from "../../gen/gantry/v1/producer_pb.js";
import { StatusSchema } from "../../gen/google/rpc/status_pb.js";
import { Health } from "../../gen/grpc/health/v1/health_pb.js";

/** A failed call: the gRPC `status` by name, and the fields of the gantry.v1.Error in its details. */
export class CallError extends Error {
  readonly status: string;
  readonly code: string | undefined;
  readonly retryable: boolean | undefined;
  readonly outcomeUnknown: boolean | undefined;

  constructor(error: ServiceError) {
    super(error.details);
    const [bytes] = error.metadata?.get("grpc-status-details-bin") ?? [];
    const detail = bytes && anyUnpack(fromBinary(StatusSchema, bytes as Buffer).details[0]!, ErrorSchema);
    this.status = status[error.code];
    if (detail)
      [this.code, this.retryable, this.outcomeUnknown] = [detail.code, detail.retryable, detail.outcomeUnknown];
  }
}

/** A request, or bytes to send as they are. */
type Request<Input extends DescMessage> = MessageInitShape<Input> | Uint8Array;
type ItemOf<Response> = Response extends { messages: (infer Item)[] } ? Item : never;

/** Responses are read only as they are asked for, so a test that stops asking is a client that stops reading. */
export class PlainStream<Input extends DescMessage, Response> {
  private readonly call;
  private readonly responses: AsyncIterator<Response>;
  private readonly spare: ItemOf<Response>[] = [];
  private failure: CallError | undefined;

  constructor(call) {
    this.call = call;
    // The error ends the stream only after the responses before it.
    call.on("error", (error) => (this.failure = new CallError(error)));
    call.read(0);
    this.responses = (async function* () {
      for (;;) {
        const response = call.read();
        if (response !== null) yield response;
        else if (call.readableEnded) return;
        else {
          await new Promise<void>((resolve) => {
            const wake = () => resolve(void call.off("readable", wake).off("end", wake));
            call.on("readable", wake).on("end", wake);
          });
        }
      }
    })();
  }

  /** The next response. Throws the call's error, or if it has ended well. */
  async next(): Promise<Response> {
    const { done, value } = await this.responses.next();
    if (done) throw this.failure ?? new Error("The stream has ended");
    return value;
  }

  /** Skips responses until one passes. */
  async until(passes: (response: Response) => unknown): Promise<Response> {
    for (;;) {
      const response = await this.next();
      if (passes(response)) return response;
    }
  }

  /** The next `count` messages of a Pull or Read. */
  async take(count: number): Promise<ItemOf<Response>[]> {
    while (this.spare.length < count)
      this.spare.push(...((await this.next()) as { messages: ItemOf<Response>[] }).messages);
    return this.spare.splice(0, count);
  }

  /** All responses to the end. */
  async rest(): Promise<Response[]> {
    const responses: Response[] = [];
    for (let step = await this.responses.next(); !step.done; step = await this.responses.next())
      responses.push(step.value);
    if (this.failure) throw this.failure;
    return responses;
  }

  /** `taken` runs once the transport has taken the request. */
  write(request: Request<Input>, taken?: () => void): void {
    this.call.write(request, taken);
  }

  end(): void {
    this.call.end();
  }

  cancel(): void {
    this.call.cancel();
  }
}

type Stub<Service extends DescService> = {
  [Name in keyof Service["method"]]: Service["method"][Name] extends infer Method extends Pick<
    DescMethod,
    "methodKind" | "input" | "output"
  >
    ? (
        request?: Request<Method["input"]>,
      ) => Method["methodKind"] extends "unary"
        ? Promise<MessageShape<Method["output"]>>
        : PlainStream<Method["input"], MessageShape<Method["output"]>>
    : never;
};

export type PlainClient = ReturnType<typeof plainClient>;

export function plainClient(address: string) {
  const options = { "grpc.enable_http_proxy": 0, "grpc.use_local_subchannel_pool": 1 };
  const grpc = new Client(address, credentials.createInsecure(), options);
  const streams: { cancel(): void }[] = [];

  const caller =
    (method: DescMethod) =>
    (request = {}) => {
      const path = `/${method.parent.typeName}/${method.name}`;
      const encode = (value) =>
        Buffer.from(value instanceof Uint8Array ? value : toBinary(method.input, create(method.input, value)));
      const decode = (bytes) => fromBinary(method.output, bytes);
      if (method.methodKind === "unary") {
        return new Promise((resolve, reject) =>
          grpc.makeUnaryRequest(path, encode, decode, request, (error, response) =>
            error ? reject(new CallError(error)) : resolve(response),
          ),
        );
      }
      const stream = new PlainStream(
        method.methodKind === "server_streaming"
          ? grpc.makeServerStreamRequest(path, encode, decode, request)
          : grpc.makeBidiStreamRequest(path, encode, decode),
      );
      streams.push(stream);
      return stream;
    };
  const stub = <Service extends DescService>(service: Service) =>
    Object.fromEntries(service.methods.map((method) => [method.localName, caller(method)])) as Stub<Service>;

  return {
    grpc,
    producer: stub(Producer),
    consumer: stub(Consumer),
    admin: stub(Admin),
    nameServer: stub(NameServer),
    health: stub(Health),
    close() {
      for (const stream of streams) stream.cancel();
      grpc.close();
    },
  };
}

export const bytesOf = (text: string): Buffer => Buffer.from(text);
export const textOf = (message: { body: Uint8Array } | undefined): string => Buffer.from(message!.body).toString();
