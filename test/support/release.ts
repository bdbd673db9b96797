// The last release, as scripts/release.js builds it.
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { releaseRoot } from "../../scripts/release.js";
import type * as Sdk from "../../src/client/index.js";

export const RELEASE_COMMAND: string = join(releaseRoot, "dist/src/cli/main.js");

/** Typed as today's, which only adds to it. */
export function releaseSdk(): Promise<typeof Sdk> {
  return import(pathToFileURL(join(releaseRoot, "dist/src/client/index.js")).href);
}
