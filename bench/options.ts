import { availableParallelism, cpus, totalmem, type } from "node:os";
import { InvalidArgumentError } from "commander";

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
