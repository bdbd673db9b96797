// Results go to stdout; notes, progress and errors go to stderr.
import { fstatSync, writeFileSync } from "node:fs";
import displayWidth from "fast-string-width";
import { CommandError, OutputClosed } from "../errors.js";
import { printable } from "../../common/util/printable.js";
import { formatCount } from "../../common/util/count-text.js";

export type Cell = string | number | undefined;

/** One line, or several. */
export type Lines = string | readonly string[];

const STDOUT = 1;
const TABLE_BLOCK_ROWS = 1000;

let stdoutIsFile: boolean | undefined;

/** Resolves once the system has taken every byte. Rejects with OutputClosed if the reader has gone. */
export async function write(data: string | Uint8Array): Promise<void> {
  try {
    // Node's own stream ignores a short write to a file, as on a full disk.
    if ((stdoutIsFile ??= fstatSync(STDOUT).isFile())) return writeFileSync(STDOUT, data);
    await new Promise<void>((resolve, reject) => {
      process.stdout.write(data, (error) => (error ? reject(error) : resolve()));
    });
  } catch (error) {
    const { code = "", message } = error as NodeJS.ErrnoException;
    if (["EPIPE", "ECONNRESET", "ERR_STREAM_DESTROYED"].includes(code)) throw new OutputClosed();
    throw new CommandError(`The output cannot be written (${message}). Make room, or send it elsewhere.`);
  }
}

/** Prints lines for people. */
export async function print(...lines: Lines[]): Promise<void> {
  await write(
    lines
      .flat()
      .map((line) => `${printable(line)}\n`)
      .join(""),
  );
}

/** Prints one line of JSON. */
export function printJson(value: unknown): Promise<void> {
  return print(JSON.stringify(value));
}

/** Prints a command's result: `value` with `--json`, otherwise `lines`. */
export function printResult(options: { json?: boolean }, value: unknown, ...lines: Lines[]): Promise<void> {
  return options.json ? printJson(value) : print(...lines);
}

/** Tells the user something that is not a result. */
export function note(...lines: string[]): void {
  process.stderr.write(lines.map((line) => `${printable(line)}\n`).join(""));
}

function formatCell(cell: Cell): string {
  return typeof cell === "number" ? formatCount(cell) : printable(cell || "-");
}

/** The spaces that fill `text` out to `width` terminal columns. A Chinese character or an emoji takes two. */
function padding(text: string, width: number): string {
  return " ".repeat(width - displayWidth(text));
}

/** Aligned lines: numbers to the right, text to the left. */
export function table(headings: readonly string[], rows: readonly (readonly Cell[])[]): string[] {
  const cells = [headings, ...rows.map((row) => row.map(formatCell))];
  const columns = headings.map((_, column) => ({
    width: cells.reduce((width, row) => Math.max(width, displayWidth(row[column] ?? "")), 0),
    numeric: rows.some((row) => typeof row[column] === "number"),
  }));
  return cells.map((row) =>
    columns
      .map(({ width, numeric }, column) => {
        const text = row[column] ?? "";
        return numeric ? padding(text, width) + text : text + padding(text, width);
      })
      .join("  ")
      .trimEnd(),
  );
}

/** Aligned "Label: value" lines. A label without a value is left out. */
export function fields(values: Readonly<Record<string, Cell>>): string[] {
  const present = Object.entries(values).filter(([, value]) => value !== undefined && value !== "");
  const width = Math.max(...present.map(([label]) => displayWidth(label)));
  return present.map(([label, value]) => `${label}: ${padding(label, width)}${formatCell(value)}`);
}

export interface Listing<Item> {
  headings: readonly string[];
  row(item: Item): Cell[];
  json(item: Item): unknown;
  /** Said on stderr if there is nothing to list. */
  empty: string;
}

/** Prints a listing of any length in bounded memory: tables, or one object a line. */
export async function printListing<Item>(
  options: { json?: boolean; count?: number },
  items: AsyncIterable<Item>,
  listing: Listing<Item>,
): Promise<void> {
  const rows: Cell[][] = [];
  let count = 0;
  try {
    for await (const item of items) {
      if (options.json) await printJson(listing.json(item));
      else rows.push(listing.row(item));
      if (rows.length === TABLE_BLOCK_ROWS) await print(table(listing.headings, rows.splice(0)));
      if (++count === options.count) break;
    }
  } finally {
    // A listing that ends in an error has still found these.
    if (rows.length > 0) await print(table(listing.headings, rows));
  }
  if (count === 0 && !options.json) note(listing.empty);
}
