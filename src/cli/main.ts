#!/usr/bin/env node
import { CommanderError } from "commander";
import { GantryError } from "../common/model/errors.js";
import { CommandError, OutputClosed, UsageError } from "./errors.js";
import { note } from "./output/output.js";
import { createProgram } from "./program.js";
import { exitWhenFlushed, handleSignalsAsFirstProcess } from "./stop-signal.js";

const EXIT = { done: 0, failed: 1, usage: 2 } as const;

function report(caught: unknown, asJson: boolean): number {
  if (caught instanceof OutputClosed) return EXIT.done;
  // Commander has printed its own message, or the help that was asked for.
  if (caught instanceof CommanderError) return caught.exitCode === 0 ? EXIT.done : EXIT.usage;
  if (caught instanceof UsageError || caught instanceof CommandError) {
    note(`error: ${caught.message}`);
    return caught instanceof UsageError ? EXIT.usage : EXIT.failed;
  }
  const error = GantryError.from(caught);
  note(...`error: ${error.message}${asJson ? ` [${error.code}]` : ""}`.split("\n"));
  if (error !== caught && caught instanceof Error) note(...(caught.stack ?? "").split("\n"));
  return EXIT.failed;
}

// The code that wrote gets the error, so the stream's own event is ignored.
for (const stream of [process.stdout, process.stderr]) stream.on("error", () => undefined);

handleSignalsAsFirstProcess();

let code: number = EXIT.done;
try {
  await createProgram().parseAsync();
} catch (caught) {
  code = report(caught, process.argv.includes("--json"));
}
await exitWhenFlushed(code);
