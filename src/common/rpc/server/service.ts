import type { DescMessage, DescMethod, DescService, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import type { CallInfo, DuplexStream, ServerStream } from "./server-stream.js";

export type UnaryHandler<Input extends DescMessage = DescMessage, Output extends DescMessage = DescMessage> = (
  request: MessageShape<Input>,
  call: CallInfo,
) => MessageInitShape<Output> | Promise<MessageInitShape<Output>>;

/** For a hot method: takes and gives encoded messages. */
export interface RawUnaryHandler {
  raw(request: Buffer, call: CallInfo): Promise<Buffer>;
}

/** The stream stays open after the handler returns, until it is ended. A throw ends it with that error. */
export type ServerStreamHandler<Input extends DescMessage = DescMessage, Output extends DescMessage = DescMessage> = (
  request: MessageShape<Input>,
  stream: ServerStream<Output>,
) => void | Promise<void>;

export type DuplexHandler<Output extends DescMessage = DescMessage> = (stream: DuplexStream<Output>) => void;

type Handler<Method extends Pick<DescMethod, "methodKind" | "input" | "output">> = Method["methodKind"] extends "unary"
  ? UnaryHandler<Method["input"], Method["output"]> | RawUnaryHandler
  : Method["methodKind"] extends "server_streaming"
    ? ServerStreamHandler<Method["input"], Method["output"]>
    : DuplexHandler<Method["output"]>;

export type Handlers<Service extends DescService> = {
  [Name in keyof Service["method"]]: Handler<Service["method"][Name]>;
};

export interface ServiceImplementation {
  readonly service: DescService;
  readonly handlers: Readonly<Record<string, unknown>>;
  /** Only other nodes call it, so reflection does not show it. */
  readonly unlisted?: boolean;
}

/** Has the compiler check that there is a handler of the right type for every method. */
export function implement<Service extends DescService>(
  service: Service,
  handlers: Handlers<Service>,
): ServiceImplementation {
  return { service, handlers };
}
