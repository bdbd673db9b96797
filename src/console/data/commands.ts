/** Aims the commands that the console suggests at the server that gave this page. */
import { DEFAULTS } from "../../common/model/limits.js";
import { aimAdvice, shellWord } from "../../common/model/reports/commands.js";

/** A server that listens on every interface is reached by the name that the browser used. */
const WILDCARD_HOST = /^(0\.0\.0\.0|\[::\])(?=:)/;

let route: readonly string[] = [];

export function setServerAddress(address: string): void {
  const reachable = address.replace(WILDCARD_HOST, location.hostname);
  route = reachable === "" || reachable === DEFAULTS.address ? [] : ["--server", reachable];
}

export function commandLine(...words: readonly string[]): string {
  return ["gantry", ...words, ...route].map(shellWord).join(" ");
}

/** The server's advice, with the command at its end aimed at this server. */
export function aimed(advice: string): string {
  return aimAdvice(advice, route);
}
