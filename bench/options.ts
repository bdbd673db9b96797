import { execFileSync } from "node:child_process";
import { availableParallelism, cpus, totalmem, type } from "node:os";
import { fileURLToPath } from "node:url";
import { type Command, InvalidArgumentError } from "commander";

/** Where the peers are installed. This file runs from dist/bench. */
export const DEFAULT_CACHE: string = fileURLToPath(new URL("../../.bench", import.meta.url));

const RELEASE_SCRIPT = fileURLToPath(new URL("../../scripts/release.js", import.meta.url));

/** The script's last line is where it has built the release. */
export function buildRelease(): string {
  const output = execFileSync(process.execPath, [RELEASE_SCRIPT], { encoding: "utf8", stdio: ["ignore", "pipe", 2] });
  return output.trim().split("\n").at(-1)!;
}

export function parseCount(text: string): number {
  if (!/^[1-9]\d?$/.test(text)) throw new InvalidArgumentError("Give a whole number from 1 to 99.");
  return Number(text);
}

export function describeMachine(): string {
  return (
    `${availableParallelism()} cores (${cpus()[0]?.model.trim() ?? "unknown"}), ` +
    `${Math.round(totalmem() / 2 ** 30)} GiB, ${type()}, Node ${process.version}`
  );
}

/** The items that a list of ids names, or all of them. */
export function pick<T extends { id: string }>(
  program: Command,
  all: T[],
  list: string | undefined,
  what: string,
): T[] {
  const ids = list?.split(",").map((id) => id.trim());
  const unknown = ids?.find((id) => !all.some((item) => item.id === id));
  const known = [...new Set(all.map(({ id }) => id))].join(", ");
  if (unknown !== undefined) program.error(`error: there is no ${what} "${unknown}". Choose from: ${known}.`);
  return all.filter(({ id }) => ids?.includes(id) ?? true);
}
