/** The built console. In the bundle that programs import, scripts/bundle-library.js puts the files themselves here. */
import { readFile } from "node:fs/promises";

/** Run from its source, the server still serves the built console. */
const CONSOLE_FOLDER = new URL(
  import.meta.url.endsWith(".ts") ? "../../../dist/src/console/" : "../../console/",
  import.meta.url,
);

export function readConsoleFile(name: string): Promise<string> {
  return readFile(new URL(name, CONSOLE_FOLDER), "utf8");
}
