#!/usr/bin/env node
import { type Command, CommanderError } from "commander";
import { GantryError } from "../common/model/errors.js";
import { CommandError, OutputClosed, UsageError } from "./errors.js";
import { withFlagNames } from "./field-names.js";
import { note } from "./output/output.js";
import { createProgram } from "./program.js";
import { exitWhenFlushed, handleSignalsAsFirstProcess } from "./stop-signal.js";

const EXIT = { done: 0, failed: 1, usage: 2 } as const;

function report(caught: unknown, command: Command | undefined): number {
  if (caught instanceof OutputClosed) return EXIT.done;
  // Commander has printed its own message, or the help that was asked for.
  if (caught instanceof CommanderError) return caught.exitCode === 0 ? EXIT.done : EXIT.usage;
  if (caught instanceof UsageError || caught instanceof CommandError) {
    note(`error: ${caught.message}`);
    return caught instanceof UsageError ? EXIT.usage : EXIT.failed;
  }
  const error = GantryError.from(caught);
  const message = command ? withFlagNames(error, command) : error.message;
  note(...`error: ${message}${command?.opts().json ? ` [${error.code}]` : ""}`.split("\n"));
  if (error !== caught && caught instanceof Error) note(...(caught.stack ?? "").split("\n"));
  return EXIT.failed;
}

// A write's callback gets its error. Without a listener, the stream's event for the same error would end the process.
for (const stream of [process.stdout, process.stderr]) stream.on("error", () => undefined);

handleSignalsAsFirstProcess();

let code: number = EXIT.done;
let running: Command | undefined;
try {
  await createProgram()
    .hook("preAction", (_, command) => void (running = command))
    .parseAsync();
} catch (caught) {
  code = report(caught, running);
}
await exitWhenFlushed(code);
