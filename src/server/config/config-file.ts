/** Reads a YAML or JSON config file into keys and texts. Each keeps its line number, for error messages. */
import { createReadStream } from "node:fs";
import { buffer } from "node:stream/consumers";
import { LineCounter, isMap, isScalar, parseDocument } from "yaml";
import { GantryError, quote } from "../../common/model/errors.js";
import { decodeText } from "../../common/util/text-decoder.js";

const FILE_BYTES_MAX = 64 * 1024;

export interface FileEntry {
  readonly key: string;
  /** As it was written, so that YAML's guesses at types change nothing. Undefined for null. */
  readonly text: string | undefined;
  /** The file and line, for messages. */
  readonly origin: string;
}

function refuse(reason: string, hint: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", reason, { hint });
}

async function readBytes(path: string): Promise<Buffer> {
  const bytes = await buffer(createReadStream(path, { end: FILE_BYTES_MAX })).catch((error: NodeJS.ErrnoException) => {
    const problem = error.code === "ENOENT" ? "does not exist" : `cannot be read (${error.code})`;
    throw refuse(`The config file ${quote(path)} ${problem}.`, "Give --config the path of a YAML or JSON file.");
  });
  if (bytes.length <= FILE_BYTES_MAX) return bytes;
  throw refuse(`The config file ${quote(path)} is larger than 64 KiB.`, "Check that it is the right file.");
}

/** Blanks out what editors and web pages add around settings. Every line keeps its number. */
function tidy(source: string): string {
  return source
    .replace(/\r\n?/g, "\n")
    .replace(/^[ \t]*(\/\/|```).*$/gm, "")
    .replace(/^([\w-]+:)\u00a0/gm, "$1 ");
}

/** The keys and values of a YAML or JSON file. JSON is YAML, so one parser gives both the same messages. */
export async function readConfigFile(path: string): Promise<FileEntry[]> {
  const text = decodeText(await readBytes(path));
  if (text === undefined) throw refuse(`The config file ${quote(path)} is not UTF-8 text.`, "Save it as UTF-8.");
  const source = tidy(text);
  const lineCounter = new LineCounter();
  const document = parseDocument(source, { lineCounter, prettyErrors: false, uniqueKeys: false });
  const originAt = (position: number): string => `${quote(path)}, line ${lineCounter.linePos(position).line}`;
  const shape = 'Write one "key: value" a line, or one JSON object.';

  const [error] = document.errors;
  if (error) {
    const problem = error.code === "MULTIPLE_DOCS" ? "a second document starts here" : error.message;
    throw refuse(`${originAt(error.pos[0])} is not valid YAML or JSON: ${problem}.`, shape);
  }
  const { contents } = document;
  if (contents === null || (isScalar(contents) && contents.value === null)) {
    // A failed copy or template leaves such a file, and the defaults have no authentication.
    throw refuse(
      `The config file ${quote(path)} holds no settings.`,
      "If the defaults are meant, write {} in it, or do not name it.",
    );
  }
  if (!isMap(contents)) throw refuse(`${originAt(contents.range[0])} holds no keys and values.`, shape);

  return contents.items.map(({ key, value }): FileEntry => {
    const origin = originAt(key.range[0]);
    if (!isScalar(key) || !isScalar(value)) {
      throw refuse(`${origin}: ${quote(String(key))} needs one plain value.`, `Settings are not nested. ${shape}`);
    }
    return { key: key.source, text: value.value === null ? undefined : value.source, origin };
  });
}
