import { GantryError, quote } from "../../../common/model/errors.js";
import { isDiskFull } from "./disk.js";

const PATH_CHARACTERS_MAX = 130;

/** Keeps the end of a long path, since that is what names the file. */
export function quotePath(path: string): string {
  return quote(path.length > PATH_CHARACTERS_MAX ? `…${path.slice(-PATH_CHARACTERS_MAX)}` : path);
}

export function fileDamaged(path: string, problem: string): GantryError {
  return new GantryError("DATA_DAMAGED", `The file ${quotePath(path)} is damaged: ${problem}.`, {
    hint: "To list the damage, run gantry verify. Then restore a backup or run gantry repair.",
  });
}

export function formatUnsupported(path: string, found: number, known: number): GantryError {
  return new GantryError(
    "FORMAT_UNSUPPORTED",
    `The file ${quotePath(path)} has format version ${found}, and this Gantry reads version ${known}.`,
    { hint: "Run the version of Gantry that wrote it, or a newer one." },
  );
}

export function wrongShard(path: string, found: number, expected: number): GantryError {
  return new GantryError("DIRECTORY_UNUSABLE", `The file ${quotePath(path)} is of shard ${found}, not ${expected}.`, {
    hint: "Move it back to the directory that it came from.",
  });
}

export function formatMebibytes(bytes: number): string {
  return `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

export function diskFull(path: string, detail: string = ""): GantryError {
  return new GantryError("DISK_FULL", `The disk that holds ${quotePath(path)} is full${detail}.`, {
    hint: "Free some space or shorten retention. Writing resumes by itself.",
    retryable: true,
  });
}

export function storeClosed(): GantryError {
  return new GantryError("CLOSED", "The log is closed.", { hint: "Try again once it has reopened.", retryable: true });
}

/** A failed disk call as a GantryError. Anything else that was thrown passes unchanged. */
export function explainDiskError(caught: unknown, path: string): unknown {
  if (caught instanceof GantryError || !/^E[A-Z]+$/.test(String((caught as { code?: unknown } | null)?.code))) {
    return caught;
  }
  return isDiskFull(caught) ? diskFull(path) : storageFailed(caught, path, false);
}

export function storageFailed(cause: unknown, path: string, outcomeUnknown: boolean): GantryError {
  const detail = cause instanceof Error ? cause.message : String(cause);
  return new GantryError("STORAGE_FAILED", `Storage at ${quotePath(path)} failed: ${quote(detail)}.`, {
    hint: "Check the disk, its permissions and the system log.",
    retryable: true,
    outcomeUnknown,
    cause,
  });
}
