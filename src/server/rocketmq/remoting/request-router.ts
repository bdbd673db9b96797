/** Takes each request through the port's checks to its handler, and its answer back. */
import { atLimit, tooLarge } from "../../../common/model/at-limit.js";
import { invariant } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { PortLimits } from "../../../common/rpc/server/limits/admission.js";
import type { Connections } from "../../../common/rpc/server/limits/connections.js";
import { ANONYMOUS } from "../../api/access/access.js";
import { authenticate } from "../authenticate.js";
import { failureText } from "../failures.js";
import { answerOfCaught, Rejection } from "./errors.js";
import type { Names } from "./names.js";
import { Request } from "./request.js";
import { type Answer, type FrontContext, type Handler, type Service, SILENCE } from "./service.js";
import { verifySignature } from "./signature.js";
import { REQUEST, RESPONSE } from "./wire/codes.js";
import { type Command, FLAG } from "./wire/command.js";
import type { Connection } from "./wire/connection.js";

/** How many of one kind of request were handled, and how many of those were refused or failed. */
export interface RequestCount {
  readonly request: string;
  total: number;
  failed: number;
}

/**
 * Clients take an error for a result here, and lose messages: Java 4.9 starts at the end of the queue after one, and Go
 * commits past the message that it could not send back. With no answer they try again.
 */
const SILENT_ON_FAILURE: ReadonlySet<number> = new Set([REQUEST.queryCommittedOffset, REQUEST.sendBack]);
/** What a connection may have open, however many the others have. */
const ASSURED_REQUESTS = 8;
const ASSURED_BYTES = 64 * 1024;
/** Roughly what an open request holds beside its frame. */
const REQUEST_OVERHEAD_BYTES = 512;

function heldBytesOf({ headerBytes, body }: Command): number {
  return REQUEST_OVERHEAD_BYTES + headerBytes + body.length;
}

export class RequestRouter {
  private openRequests: number = 0;
  private onIdle: (() => void) | undefined;
  private openBytes: number = 0;
  private readonly handlers: Map<number, Handler> = new Map();
  private readonly countsByCode: Map<number, RequestCount> = new Map(
    Object.entries(REQUEST).map(([name, code]) => {
      const request = name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
      return [code, { request, total: 0, failed: 0 }];
    }),
  );
  private readonly otherCount: RequestCount = { request: "other", total: 0, failed: 0 };

  constructor(
    private readonly context: FrontContext,
    private readonly port: { names: Names; connections: Connections; limits: PortLimits },
    services: readonly Service[],
  ) {
    for (const [code, handler] of services.flatMap(({ handlers }) => Object.entries(handlers))) {
      invariant(!this.handlers.has(Number(code)), "a request has one handler", { code });
      this.handlers.set(Number(code), handler);
    }
  }

  counts(): RequestCount[] {
    return [...this.countsByCode.values(), this.otherCount].filter(({ total }) => total > 0);
  }

  /** Resolves once every request has been answered. For one caller. */
  async untilIdle(): Promise<void> {
    if (this.openRequests > 0) await new Promise<void>((resolve) => (this.onIdle = resolve));
  }

  /** `oversizedBytes` is the size of a body that was not read. */
  dispatch(connection: Connection, command: Command, oversizedBytes?: number): void {
    this.countOf(command).total++;
    try {
      if (oversizedBytes !== undefined) throw overSize(oversizedBytes);
      const answer = this.start(connection, command);
      if (answer instanceof Promise) this.awaitAnswer(connection, command, answer);
      else this.answer(connection, command, answer);
    } catch (caught) {
      this.fail(connection, command, caught);
    }
  }

  /** A failure that gets no answer is logged instead, since the client cannot tell its application why. */
  fail(connection: Connection, command: Command, caught: unknown): void {
    const { logger, warnings } = this.context;
    const count = this.countOf(command);
    const answer = answerOfCaught(command.code, caught, logger);
    const isSilent = SILENT_ON_FAILURE.has(command.code) || (command.flag & FLAG.oneWay) !== 0;
    count.failed++;
    if (isSilent || answer.code === RESPONSE.noPermission) {
      const details = { request: count.request, reason: answer.remark };
      warnings.warn(connection.remote.text, "Refused a request of a RocketMQ client", details);
    }
    if (!isSilent) this.answer(connection, command, answer);
  }

  private start(connection: Connection, command: Command): Answer | Promise<Answer> {
    const { access } = this.context;
    const principal = authenticate(access, verifySignature, command);
    if (access.enforced && principal === ANONYMOUS)
      access.unsecured?.note(connection.peerKey, "credential", "rocketmq");
    if (!connection.isAdmitted) {
      this.port.connections.classify(connection.peerKey, "client");
      connection.isAdmitted = true;
    }
    if (this.context.closed()) throw new Rejection(RESPONSE.unavailable, "The server is shutting down.");
    const handler = this.handlers.get(command.code);
    if (!handler) {
      const text = `Gantry does not support request code ${command.code}. For administration, use the gantry command or its console.`;
      throw new Rejection(RESPONSE.notSupported, text);
    }
    this.checkRoom(connection);
    return handler(new Request(command, connection, principal, this.port.names));
  }

  private checkRoom({ openRequests, openBytes }: Connection): void {
    if (openRequests < ASSURED_REQUESTS && openBytes < ASSURED_BYTES) return;
    const { callsPerConnection, calls, bytesInFlightPerConnection, bytesInFlight } = this.port.limits;
    const hint = "Make fewer or smaller requests at once.";
    if (openRequests >= callsPerConnection) throw atLimit("open requests of one connection", callsPerConnection, hint);
    if (this.openRequests >= calls) throw atLimit("open requests", calls, hint);
    if (openBytes >= bytesInFlightPerConnection) {
      throw atLimit("request bytes in flight of one connection", bytesInFlightPerConnection, hint);
    }
    if (this.openBytes >= bytesInFlight) throw atLimit("request bytes in flight", bytesInFlight, hint);
  }

  private awaitAnswer(connection: Connection, command: Command, pending: Promise<Answer>): void {
    const bytes = heldBytesOf(command);
    this.count(connection, 1, bytes);
    pending.then(
      (answer) => {
        this.count(connection, -1, -bytes);
        this.answer(connection, command, answer);
      },
      (caught: unknown) => {
        this.count(connection, -1, -bytes);
        this.fail(connection, command, caught);
      },
    );
  }

  private count(connection: Connection, requests: number, bytes: number): void {
    this.openRequests += requests;
    this.openBytes += bytes;
    connection.openRequests += requests;
    connection.openBytes += bytes;
    if (this.openRequests === 0) this.onIdle?.();
  }

  private answer(connection: Connection, { flag, opaque }: Command, answer: Answer): void {
    if (answer !== SILENCE && !(flag & FLAG.oneWay))
      connection.respond(opaque, answer.code ?? RESPONSE.success, answer);
  }

  private countOf({ code }: Command): RequestCount {
    return this.countsByCode.get(code) ?? this.otherCount;
  }
}

function overSize(bodyBytes: number): Rejection {
  const error = tooLarge("request", bodyBytes, LIMITS.requestBytes, "bytes", "Send smaller messages or batches.");
  return new Rejection(RESPONSE.illegalMessage, failureText(error));
}
