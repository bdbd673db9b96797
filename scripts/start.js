// `npm start`: becomes `gantry serve` in this very process, so that arguments, signals and the exit code need no relay.
// package.json runs it with `exec`, because dash would otherwise stay in between and swallow the signals from npm.
import { pathToFileURL } from "node:url";
import { command, makeReady } from "./project.js";

await makeReady();
process.argv.splice(1, 1, command, "serve");
await import(pathToFileURL(command).href);
