import { basename } from "node:path";
import { type ErrorCode, type ErrorOptions, GantryError, quote } from "../../../common/model/errors.js";
import { isDiskFull } from "./disk.js";

const PATH_CHARACTERS_MAX = 130;

/** Keeps the end of a long path, since that is what names the file. */
export function quotePath(path: string): string {
  return quote(path.length > PATH_CHARACTERS_MAX ? `…${path.slice(-PATH_CHARACTERS_MAX)}` : path);
}

export type PathNamer = (path: string) => string;

/** An error that names files. Callers are told only their base names: where a server keeps its data is private. */
export function fileError(code: ErrorCode, explain: (name: PathNamer) => string, options: ErrorOptions): GantryError {
  const reason = explain((path: string): string => quote(basename(path)));
  return new GantryError(code, reason, { ...options, localReason: explain(quotePath) });
}

export function fileDamaged(path: string, problem: string): GantryError {
  return fileError("DATA_DAMAGED", (name) => `The file ${name(path)} is damaged: ${problem}.`, {
    hint: "To list the damage, run gantry verify. Then restore a backup or run gantry repair.",
  });
}

export function formatUnsupported(path: string, found: number, known: number): GantryError {
  return fileError(
    "FORMAT_UNSUPPORTED",
    (name) => `The file ${name(path)} has format version ${found}, and this Gantry reads version ${known}.`,
    { hint: "Run the version of Gantry that wrote it, or a newer one." },
  );
}

export function wrongShard(path: string, found: number, expected: number): GantryError {
  return fileError("DIRECTORY_UNUSABLE", (name) => `The file ${name(path)} is of shard ${found}, not ${expected}.`, {
    hint: "Move it back to the directory that it came from.",
  });
}

export function formatMebibytes(bytes: number): string {
  return `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

export function diskFull(path: string, detail: string = ""): GantryError {
  return new GantryError("DISK_FULL", "The server's disk is full.", {
    localReason: `The disk that holds ${quotePath(path)} is full${detail}.`,
    hint: "Free some space or shorten retention. Writing resumes by itself.",
    retryable: true,
  });
}

export function storeClosed(): GantryError {
  return new GantryError("CLOSED", "The log is closed.", { hint: "Try again once it has reopened.", retryable: true });
}

/** The code of a failed system call, such as EIO. */
function systemCode(caught: unknown): string | undefined {
  return /^E[A-Z]+$/.exec(String((caught as { code?: unknown } | null)?.code))?.[0];
}

/** A failed disk call as a GantryError. Anything else that was thrown passes unchanged. */
export function explainDiskError(caught: unknown, path: string): unknown {
  if (caught instanceof GantryError || !systemCode(caught)) return caught;
  return isDiskFull(caught) ? diskFull(path) : storageFailed(caught, path, false);
}

export function storageFailed(cause: unknown, path: string, outcomeUnknown: boolean): GantryError {
  const detail = cause instanceof Error ? cause.message : String(cause);
  const code = systemCode(cause);
  return new GantryError("STORAGE_FAILED", `The server's storage failed${code ? ` with ${code}` : ""}.`, {
    localReason: `Storage at ${quotePath(path)} failed: ${quote(detail)}.`,
    hint: "Check the disk, its permissions and the system log.",
    retryable: true,
    outcomeUnknown,
    cause,
  });
}
