/** The formats of the ids of topics, groups, messages, members and leases. */
import { randomBytes } from "node:crypto";

export const SHARD_ID_MAX = 0xffff;

/** Names a topic or a group in records: 16 hex digits. */
export function randomId(): string {
  return randomBytes(8).toString("hex");
}

/** Names one pull. Those that make up one member begin with its id. */
export function newPullId(memberId: string): string {
  return memberId === "" ? randomId() : `${memberId}/${randomId()}`;
}

export function memberIdOf(pullId: string): string {
  return pullId.split("/", 1)[0]!;
}

/** A shard numbers the messages that it accepts in one epoch, so no restart or failover can use an id twice. */
export interface MessageId {
  readonly shard: number;
  readonly epoch: number;
  readonly serial: number;
}

/** 4 hex digits of shard, 8 of epoch, 12 of serial. Users are told only that it is opaque. */
export const MESSAGE_ID_CHARACTERS = 24;

function hex(value: number, digits: number): string {
  return value.toString(16).padStart(digits, "0");
}

export function formatMessageId({ shard, epoch, serial }: MessageId): string {
  return hex(shard, 4) + hex(epoch, 8) + hex(serial, 12);
}

export function parseMessageId(text: string): MessageId | undefined {
  if (!/^[0-9a-f]{24}$/i.test(text)) return undefined;
  const part = (start: number, end: number): number => parseInt(text.slice(start, end), 16);
  return { shard: part(0, 4), epoch: part(4, 12), serial: part(12, 24) };
}

/** A message id that a client made and sent as the idempotency key. A lookup by id accepts it too. */
export function isSenderId(text: string): boolean {
  return /^[0-9a-f]{32,64}$/i.test(text);
}

/** Names a member on one shard. The random part keeps the leases of another epoch or member from matching. */
export function formatMemberHandle(shard: number, token: string): string {
  return `${shard}.${token}`;
}

export function shardOfMemberHandle(handle: string): number | undefined {
  const match = /^(\d{1,5})\.[0-9a-f]{1,32}$/.exec(handle);
  return match ? Number(match[1]) : undefined;
}

/** `count` leases of one member, numbered from `first`. */
export interface LeaseSpan {
  readonly member: string;
  readonly first: number;
  readonly count: number;
}

export function formatLease(member: string, number: number): string {
  return `${member}:${number}`;
}

export function parseLease(handle: string): { shard: number; member: string; number: number } | undefined {
  const match = /^([^:]{1,40}):(\d{1,15})$/.exec(handle);
  const shard = match ? shardOfMemberHandle(match[1]!) : undefined;
  return match && shard !== undefined ? { shard, member: match[1]!, number: Number(match[2]) } : undefined;
}
