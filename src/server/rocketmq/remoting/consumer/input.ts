/** Reads the JSON bodies and the fields of consumers' requests. */
import { invalidField } from "../../../api/checks.js";
import { type Request, CLIENT_HINT } from "../request.js";

export type JsonObject = Readonly<Record<string, unknown>>;

const CLIENT_ID_CHARACTERS_MAX = 255;
/** A physical offset has 48 bits for it. */
const OFFSET_MAX = 2 ** 48 - 1;

export function objectIn(value: unknown): JsonObject {
  return typeof value === "object" && value !== null ? (value as JsonObject) : {};
}

export function objectsIn(value: unknown): JsonObject[] {
  return Array.isArray(value) ? value.map(objectIn) : [];
}

/** Without `fallback` the member is required. */
export function textIn(object: JsonObject, name: string, fallback?: string): string {
  const value = object[name] ?? fallback;
  if (typeof value !== "string") throw invalidField(name, "it is missing, or is not text", CLIENT_HINT);
  return value;
}

export function checkClientId(clientId: string): string {
  if (clientId !== "" && clientId.length <= CLIENT_ID_CHARACTERS_MAX) return clientId;
  throw invalidField(
    "clientId",
    `it must have 1 to ${CLIENT_ID_CHARACTERS_MAX} characters`,
    "Shorten the instance name.",
  );
}

export function checkWhole(name: string, value: unknown, max: number = OFFSET_MAX): number {
  if (Number.isInteger(value) && (value as number) >= 0 && (value as number) <= max) return value as number;
  throw invalidField(name, `it is not a whole number from 0 to ${max}`, CLIENT_HINT);
}

/** A queue's number or an offset. */
export function whole(request: Request, name: string): number {
  return checkWhole(name, request.integer(name));
}

/** For what a client may ask too much or too little of. */
export function clamped(request: Request, name: string, min: number, max: number, fallback: number = max): number {
  return Math.max(min, Math.min(request.integer(name, fallback), max));
}
