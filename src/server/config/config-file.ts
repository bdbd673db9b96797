/** Reads a YAML or JSON config file into keys and texts. Each keeps its line number, for error messages. */
import { isMap, isScalar, isSeq } from "yaml";
import { quote } from "../../common/model/errors.js";
import { readYamlFile, refuse } from "./yaml-file.js";

const FILE_BYTES_MAX = 64 * 1024;

export interface FileEntry {
  readonly key: string;
  /** As it was written, so that YAML's guesses at types change nothing. Undefined for null. */
  readonly text: string | undefined;
  /** It was written as a list. `text` then has the items with commas between them. */
  readonly isList: boolean;
  /** The file and line, for messages. */
  readonly origin: string;
}

/** The keys and values of a YAML or JSON file. */
export async function readConfigFile(path: string): Promise<FileEntry[]> {
  const shape = 'Write one "key: value" a line, or one JSON object.';
  const kind = { name: "The config file", flag: "--config", bytesMax: FILE_BYTES_MAX, shape };
  const { contents, originAt } = await readYamlFile(path, kind);
  if (contents === null) {
    // A failed copy or template leaves such a file, and the defaults have no authentication.
    throw refuse(
      `The config file ${quote(path)} holds no settings.`,
      "If the defaults are meant, write {} in it, or do not name it.",
    );
  }
  if (!isMap(contents)) throw refuse(`${originAt(contents.range[0])} holds no keys and values.`, shape);

  return contents.items.map(({ key, value }): FileEntry => {
    const origin = originAt(key.range[0]);
    const items = isSeq(value) ? value.items : [value];
    if (!isScalar(key) || !items.every((item) => isScalar(item))) {
      throw refuse(`${origin}: ${quote(String(key))} needs one plain value.`, `Settings are not nested. ${shape}`);
    }
    const text = items.every((item) => item.value === null) ? undefined : items.map((item) => item.source).join(",");
    return { key: key.source, text, isList: isSeq(value), origin };
  });
}
