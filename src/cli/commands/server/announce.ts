// What a running server tells the person who started it.
import { print } from "../../output/output.js";

/** A server serves whether or not anyone reads its stdout. */
export function announce(...lines: string[]): void {
  print(lines).catch(() => undefined);
}

/** A user who started the command through npm may have no `gantry` on the PATH. */
export function launcher(): string {
  return ["start", "npx"].includes(process.env.npm_lifecycle_event ?? "") ? "npx " : "";
}
