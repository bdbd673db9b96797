// Shows the server's findings, with commands that reach the same server.
import type { Finding } from "../../client/index.js";
import { aimAdvice } from "../../common/model/reports/commands.js";
import { type ClientOptions, commandLine, routeFlags } from "../client.js";

/** How a figure that the server does not know is printed. */
export const UNKNOWN = "?";

export type AimedFinding = Omit<Finding, "next"> & { next: { purpose: string; command: string }[] };

export function aimFinding(finding: Finding, options: ClientOptions): AimedFinding {
  return {
    ...finding,
    text: aimAdvice(finding.text, routeFlags(options)),
    advice: finding.advice && aimAdvice(finding.advice, routeFlags(options)),
    next: finding.next.map((step) => ({ purpose: step.purpose, command: commandLine(options, ...step.arguments) })),
  };
}

export function findingLines({ text, advice, next }: AimedFinding): string[] {
  return [advice ? `${text} ${advice}` : text, ...next.map(({ purpose, command }) => `  ${purpose}: ${command}`)];
}
