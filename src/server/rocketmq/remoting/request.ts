import { GantryError } from "../../../common/model/errors.js";
import type { Principal } from "../../api/access/access.js";
import { invalidField } from "../../api/checks.js";
import type { Names } from "./names.js";
import type { Peer } from "./peer.js";
import type { Command, Fields } from "./wire/command.js";

const GO_VERSION = 317;
const ZERO = 0x30;
const INTEGER = /^-?\d{1,19}$/;
export const CLIENT_HINT = "Use one of RocketMQ's clients.";

/** A request whose sender has been identified. Its readers throw INVALID_ARGUMENT for what is missing or malformed. */
export class Request {
  readonly code: number;
  /** The sender's release: 317 is Go, 409 is Java 4.9.8, 413 is 5.0.0. */
  readonly version: number;
  readonly fields: Fields;
  /** Part of a larger buffer, so copy what is kept. */
  readonly body: Buffer;

  constructor(
    command: Command,
    readonly peer: Peer,
    readonly principal: Principal,
    private readonly names: Names,
  ) {
    this.code = command.code;
    this.version = command.version;
    this.fields = command.fields;
    this.body = command.body;
  }

  text(name: string): string {
    const value = this.fields[name];
    if (!value) throw invalidField(name, "it is missing", CLIENT_HINT);
    return value;
  }

  /** Exact up to 2^53. Without `fallback` the field is required. */
  integer(name: string, fallback?: number): number {
    const value = this.fields[name];
    // Most are one digit, and every send has six of them.
    const digit = value?.length === 1 ? value.charCodeAt(0) - ZERO : -1;
    if (digit >= 0 && digit <= 9) return digit;
    return fallback !== undefined && !value ? fallback : Number(this.digits(name));
  }

  bigint(name: string): bigint {
    return BigInt(this.digits(name));
  }

  /** The body, which must be a JSON object. Its members are unchecked. */
  json(): Readonly<Record<string, unknown>> {
    try {
      const value: unknown = JSON.parse(this.body.toString());
      if (typeof value === "object" && value !== null && !Array.isArray(value)) return value as Record<string, unknown>;
    } catch {
      // Refused below.
    }
    throw new GantryError("INVALID_ARGUMENT", "The request's body is not a JSON object.", { hint: CLIENT_HINT });
  }

  /** Gantry's name for a topic that this client names. */
  topicOf(clientName: string): string {
    return this.names.topicOf(this.principal, this.namespace, clientName);
  }

  /** Gantry's name for a consumer or producer group. It has the namespace in it, so no two namespaces share one. */
  groupOf(clientName: string): string {
    return this.names.groupOf(this.namespace, clientName);
  }

  /** How this client would name one of Gantry's topics or groups. */
  clientNameOf(name: string): string {
    return this.names.clientNameOf(this.namespace, name);
  }

  /** `clientNameOf` for later use. It does not keep the request's bytes alive. */
  clientNamer(): (name: string) => string {
    const { names, namespace } = this;
    return (name) => names.clientNameOf(namespace, name);
  }

  get isFromGo(): boolean {
    return this.version === GO_VERSION;
  }

  /** The namespace that a 5.x client sends beside its names. Others write theirs into each name. */
  get namespace(): string {
    return this.fields.ns ?? "";
  }

  private digits(name: string): string {
    const value = this.text(name);
    if (!INTEGER.test(value)) throw invalidField(name, "it is not a whole number", CLIENT_HINT);
    return value;
  }
}
