/** Reads a user's YAML or JSON file. JSON is YAML, so one parser gives both the same messages. */
import { createReadStream } from "node:fs";
import { LineCounter, isScalar, parseDocument, type ParsedNode } from "yaml";
import { GantryError, quote } from "../../common/model/errors.js";
import { decodeText } from "../../common/util/text-decoder.js";
import { formatSize } from "../../common/model/quantities.js";

/** The limit of a kind of file, and the words for its errors. */
export interface FileKind {
  /** Starts a sentence, such as "The config file". */
  readonly name: string;
  /** The flag that named the file. */
  readonly flag: string;
  readonly bytesMax: number;
  /** Says what the file should look like. */
  readonly shape: string;
}

export interface YamlFile {
  /** Null if the file holds nothing. */
  readonly contents: ParsedNode | null;
  /** The file and line, for messages. */
  readonly originAt: (position: number) => string;
}

export function refuse(reason: string, hint: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", reason, { hint });
}

async function readBytes(path: string, { name, flag, bytesMax }: FileKind): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  try {
    for await (const chunk of (path === "-" ? process.stdin : createReadStream(path)) as AsyncIterable<Buffer>) {
      if ((bytes += chunk.length) > bytesMax) break;
      chunks.push(chunk);
    }
  } catch (caught) {
    const { code } = caught as NodeJS.ErrnoException;
    const problem = code === "ENOENT" ? "does not exist" : `cannot be read (${code})`;
    throw refuse(`${name} ${quote(path)} ${problem}.`, `Give ${flag} the path of a YAML or JSON file.`);
  }
  if (bytes <= bytesMax) return Buffer.concat(chunks);
  const limit = formatSize(bytesMax).replace(/^\d+/, "$& ");
  throw refuse(`${name} ${quote(path)} is larger than ${limit}.`, "Check that it is the right file.");
}

/** Blanks out what editors and web pages add around settings. Every line keeps its number. */
function tidy(source: string): string {
  return source
    .replace(/\r\n?/g, "\n")
    .replace(/^[ \t]*(\/\/|```).*$/gm, "")
    .replace(/^([ -]*[\w-]+:)\u00a0/gm, "$1 ")
    .trimEnd()
    .replace(/\n---$/, "")
    .concat("\n");
}

/** A `path` of "-" is stdin. */
export async function readYamlFile(path: string, kind: FileKind): Promise<YamlFile> {
  const text = decodeText(await readBytes(path, kind));
  if (text === undefined) throw refuse(`${kind.name} ${quote(path)} is not UTF-8 text.`, "Save it as UTF-8.");
  const lineCounter = new LineCounter();
  const { errors, contents } = parseDocument(tidy(text), { lineCounter, prettyErrors: false, uniqueKeys: false });
  const originAt = (position: number): string => `${quote(path)}, line ${lineCounter.linePos(position).line}`;
  const [error] = errors;
  if (error) {
    const problem = error.code === "MULTIPLE_DOCS" ? "a second document starts here" : error.message;
    throw refuse(`${originAt(error.pos[0])} is not valid YAML or JSON: ${problem}.`, kind.shape);
  }
  return { contents: isScalar(contents) && contents.value === null ? null : contents, originAt };
}
