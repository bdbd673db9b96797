import { createInterface } from "node:readline";
import { CommandError, UsageError } from "../errors.js";
import { printable } from "../../common/util/printable.js";

export interface ConfirmOptions {
  yes?: boolean;
}

/** Returns only if the user agrees to `action`, which is worded to follow "This will". */
export async function confirm(options: ConfirmOptions, action: string): Promise<void> {
  if (options.yes) return;
  if (!process.stdin.isTTY) {
    throw new UsageError(`This would ${action}, and there is no terminal to ask on. Add --yes to go ahead.`);
  }
  const prompt = createInterface({ input: process.stdin, output: process.stderr });
  const answer = await new Promise<string>((resolve) => {
    prompt.once("close", () => resolve(""));
    prompt.question(`This will ${printable(action)}. Go ahead? [y/N] `, resolve);
  });
  prompt.close();
  if (!/^y(es)?$/i.test(answer.trim())) throw new CommandError("Nothing was changed.");
}

/** Asks once about all of `actions`, if there are any. */
export async function confirmAll(options: ConfirmOptions, actions: readonly string[]): Promise<void> {
  if (actions.length > 0) await confirm(options, actions.join(", and "));
}
