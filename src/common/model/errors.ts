import { printable } from "../util/printable.js";
import { type Wording, wordingOf, type Words } from "./wording.js";

/** The gRPC status that each stable code travels under. Codes are only ever added. */
export const ERROR_STATUS = {
  INVALID_ARGUMENT: "INVALID_ARGUMENT",
  INVALID_FILTER: "INVALID_ARGUMENT",
  LIMIT_EXCEEDED: "INVALID_ARGUMENT",
  TOPIC_NOT_FOUND: "NOT_FOUND",
  GROUP_NOT_FOUND: "NOT_FOUND",
  MESSAGE_NOT_FOUND: "NOT_FOUND",
  TRANSACTION_NOT_FOUND: "NOT_FOUND",
  BROKER_NOT_FOUND: "NOT_FOUND",
  PRINCIPAL_NOT_FOUND: "NOT_FOUND",
  CREDENTIAL_NOT_FOUND: "NOT_FOUND",
  PRINCIPAL_EXISTS: "ALREADY_EXISTS",
  TOPIC_EXISTS: "ALREADY_EXISTS",
  GROUP_EXISTS: "ALREADY_EXISTS",
  GROUP_MISMATCH: "FAILED_PRECONDITION",
  MEMBER_CONNECTED: "FAILED_PRECONDITION",
  TRANSACTION_CONFLICT: "FAILED_PRECONDITION",
  CLUSTER_CONFLICT: "FAILED_PRECONDITION",
  LEASE_LOST: "FAILED_PRECONDITION",
  OFFSET_OUT_OF_RANGE: "OUT_OF_RANGE",
  TRANSACTION_UNDECIDED: "ABORTED",
  OUT_OF_SEQUENCE: "ABORTED",
  EARLIER_SEND_FAILED: "ABORTED",
  OUTCOME_UNKNOWN: "UNKNOWN",
  UNAUTHENTICATED: "UNAUTHENTICATED",
  PERMISSION_DENIED: "PERMISSION_DENIED",
  BROKER_BUSY: "RESOURCE_EXHAUSTED",
  DISK_FULL: "RESOURCE_EXHAUSTED",
  NOT_LEADER: "UNAVAILABLE",
  UNAVAILABLE: "UNAVAILABLE",
  STORAGE_FAILED: "UNAVAILABLE",
  DATA_DAMAGED: "DATA_LOSS",
  OFFSETS_JUMPED: "DATA_LOSS",
  FORMAT_UNSUPPORTED: "FAILED_PRECONDITION",
  PROTOCOL_UNSUPPORTED: "FAILED_PRECONDITION",
  DIRECTORY_LOCKED: "FAILED_PRECONDITION",
  DIRECTORY_UNUSABLE: "FAILED_PRECONDITION",
  ADDRESS_UNUSABLE: "FAILED_PRECONDITION",
  TIMEOUT: "DEADLINE_EXCEEDED",
  CANCELLED: "CANCELLED",
  CLOSED: "CANCELLED",
  INTERNAL: "INTERNAL",
} as const;

export type ErrorCode = keyof typeof ERROR_STATUS;

export type Unreachable = "network" | "tls";

export interface ErrorOptions {
  /** The next step, as a sentence. */
  hint?: Words;
  /** The same call may succeed later. */
  retryable?: boolean;
  /** The write may have happened. When false, it was refused and nothing was stored. */
  outcomeUnknown?: boolean;
  /** Which input was refused: a field as the .proto files name it, or a kind of name such as "topic". */
  field?: string | undefined;
  /** Of a failed request: the request itself is stored, with this id. */
  storedId?: string | undefined;
  /** This process could not connect, and why. It describes one hop, so it is not passed on to other processes. */
  unreachable?: Unreachable | undefined;
  /** The cause with this machine's paths, for its log and terminal. Other processes are only told `reason`. */
  localReason?: string | undefined;
  cause?: unknown;
}

export function withHint(reason: string, hint: string): string {
  return hint ? `${reason} ${hint}` : reason;
}

/** The one error class: a stable `code` for programs, a cause and a `hint` for people. */
export class GantryError extends Error {
  override readonly name: string = "GantryError";
  /** The cause alone. `message` is this and the hint. */
  readonly reason: string;
  readonly hint: string;
  readonly retryable: boolean;
  readonly outcomeUnknown: boolean;
  // Declared only, so that an error without these facts does not show them when it is printed.
  declare readonly field?: string;
  declare readonly storedId?: string;
  declare readonly unreachable?: Unreachable;
  declare readonly localReason?: string;
  /** `reason` and `hint`, with the places where they mention fields. */
  declare readonly wording: { readonly reason: Wording; readonly hint: Wording };

  constructor(
    readonly code: ErrorCode,
    words: Words,
    options: ErrorOptions = {},
  ) {
    const [reason, hint] = [wordingOf(words), wordingOf(options.hint ?? "")];
    super(withHint(options.localReason ?? reason.text, hint.text), "cause" in options ? { cause: options.cause } : {});
    this.reason = reason.text;
    this.hint = hint.text;
    // Not enumerable, so that a printed error does not show its text once more.
    Object.defineProperty(this, "wording", { value: { reason, hint } });
    this.retryable = options.retryable ?? false;
    this.outcomeUnknown = options.outcomeUnknown ?? false;
    if (options.field !== undefined) this.field = options.field;
    if (options.storedId !== undefined) this.storedId = options.storedId;
    if (options.unreachable !== undefined) this.unreachable = options.unreachable;
    if (options.localReason !== undefined) this.localReason = options.localReason;
  }

  /** Whatever was caught, as a GantryError. Anything unforeseen may have happened in the middle of a write. */
  static from(caught: unknown): GantryError {
    if (caught instanceof GantryError) return caught;
    const text = `Unexpected error: ${caught instanceof Error ? caught.message : String(caught)}.`;
    const { path, code } = (caught ?? {}) as { path?: string; code?: string };
    return new GantryError("INTERNAL", path === undefined ? text : `Unexpected error: ${code} from a file.`, {
      localReason: path === undefined ? undefined : text,
      hint: "This is a bug in Gantry: please report it with the log.",
      outcomeUnknown: true,
      cause: caught,
    });
  }
}

/** The message for a caller in another process. Unlike `message`, it never holds `localReason`. */
export function publicMessage({ reason, hint }: GantryError): string {
  return withHint(reason, hint);
}

/** The same error with `outcomeUnknown` set for a whole call: the last try's error describes only that try. */
export function withOutcome(error: GantryError, outcomeUnknown: boolean): GantryError {
  if (error.outcomeUnknown === outcomeUnknown) return error;
  const { code, retryable, field, storedId, unreachable, localReason } = error;
  const { reason, hint } = error.wording;
  return new GantryError(code, reason, { hint, retryable, outcomeUnknown, field, storedId, unreachable, localReason });
}

/** Checks our own logic. Bad input is a GantryError instead. */
export function invariant(holds: unknown, text: string, values?: Record<string, unknown>): asserts holds {
  if (!holds) throw new Error(`Broken invariant: ${text}${values ? ` ${JSON.stringify(values)}` : ""}`);
}

/** Counted after escaping, which can make six characters of one. */
const QUOTED_CHARACTERS_MAX = 140;

/** A user's text, made safe for an error message: short, in quotes, and with no control characters. */
export function quote(text: string): string {
  const shown = printable(JSON.stringify(text.slice(0, QUOTED_CHARACTERS_MAX + 1)).slice(1, -1));
  if (shown.length <= QUOTED_CHARACTERS_MAX) return `"${shown}"`;
  let end = 0;
  // Neither an escape nor a surrogate pair is cut in two.
  for (const piece of shown.match(/\\u.{4}|\\?./gsu)!) {
    if (end + piece.length > QUOTED_CHARACTERS_MAX) break;
    end += piece.length;
  }
  return `"${shown.slice(0, end)}…"`;
}
