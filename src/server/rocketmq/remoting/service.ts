/** What the parts of the Remoting front are given, and what they provide. */
import type { Clock } from "../../../common/util/clock.js";
import type { Logger } from "../../../common/util/logger.js";
import type { AccessRules } from "../../api/access/access.js";
import type { Api } from "../../api/api.js";
import type { Directory } from "../../api/context.js";
import type { Warnings } from "../warnings.js";
import type { Request } from "./request.js";
import type { Content } from "./wire/command.js";

export interface FrontContext {
  readonly api: Api;
  readonly directory: Directory;
  readonly access: AccessRules;
  /** For waits that clients also measure, such as polls and heartbeats. `advanceClock` does not move it. */
  readonly clock: Clock;
  readonly logger: Logger;
  readonly warnings: Warnings;
  /** True once the port has begun to close. */
  closed(): boolean;
}

/** Without a code, it is a success. */
export interface Answer extends Content {
  readonly code?: number | undefined;
}

/** No answer at all, for the requests whose clients take an error for a result. */
export const SILENCE: Answer = Object.freeze({});

/**
 * A connection's handlers start in the order of its requests, also those that were read just before it closed. What one
 * throws becomes its answer, through `answerOfCaught`; the two requests that must not get an error get silence.
 */
export type Handler = (request: Request) => Answer | Promise<Answer>;

/** A send, or one entry of a batch, as the client wrote it. */
export interface SentMessage {
  readonly properties: ReadonlyMap<string, string>;
  readonly reconsumeTimes: number;
  readonly maxReconsumeTimes: number | undefined;
}

/** One part of the front. Each hook is called for every service that has it. */
export interface Service {
  /** By request code. */
  readonly handlers: Readonly<Record<number, Handler>>;
  /** `data` is the heartbeat's JSON body, unchecked but for its `clientID`. */
  heartbeat?(request: Request, clientId: string, data: Readonly<Record<string, unknown>>): void | Promise<void>;
  /** The request has `clientID`, and `producerGroup` or `consumerGroup`. */
  unregister?(request: Request): void | Promise<void>;
  /** A send to `%RETRY%GROUP`, of which nothing is stored. `group` is as the client names it. */
  sendToRetryTopic?(request: Request, group: string, message: SentMessage): Promise<void>;
  /** The port is closing: answer the requests that wait. The connections close afterwards. */
  close?(): void | Promise<void>;
}
