// Reads a YAML document by tables of fields. It collects every problem with its line, so that one run shows them all.
import { InvalidArgumentError } from "commander";
import { type Alias, isAlias, isMap, isScalar, isSeq, type Node, type ParsedNode, visit, type YAMLMap } from "yaml";
import { GantryError, quote } from "../../../common/model/errors.js";
import { matchName, suggestName } from "../../../common/model/suggest.js";
import { counted } from "../../../common/util/count-text.js";
import type { YamlFile } from "../../../server/config/yaml-file.js";
import { CommandError } from "../../errors.js";
import { note } from "../../output/output.js";

const PROBLEMS_SHOWN_MAX = 20;
/** Maps that one entry may draw on through "<<". */
const MERGED_MAX = 32;
/** Such a key is no setting. It holds anchors, as in the files of Compose and GitLab. */
const TEMPLATE_KEY = /^(x-|\.)/i;

export interface Field {
  /** Default: the key. */
  readonly property?: string;
  readonly isRequired?: boolean;
  read(yaml: YamlReader, node: ParsedNode): unknown;
}

export type Fields = Readonly<Record<string, Field>>;

export interface Entry<Value> {
  readonly value: Value;
  /** The file and line of a property, or else of the entry. */
  originOf(property?: string): string;
}

export class Problems {
  private readonly shown: string[] = [];
  private count: number = 0;

  add(origin: string, text: string): void {
    if (this.count++ < PROBLEMS_SHOWN_MAX) this.shown.push(`${origin}: ${text}`);
  }

  stopIfAny(): void {
    if (this.count === 0) return;
    note(...this.shown.flatMap((text) => text.split("\n")));
    throw new CommandError(`The file has ${counted(this.count, "problem")}, so nothing was changed.`);
  }
}

function refusal(text: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", text);
}

export class YamlReader {
  /** Found in one pass, because the library searches the whole document for each alias. */
  private readonly targets: Map<Alias, Node | undefined> = new Map();

  constructor(
    private readonly file: YamlFile,
    private readonly problems: Problems,
  ) {
    const anchors = new Map<string, Node>();
    visit(file.contents, {
      Node: (_, node): void => {
        if (isAlias(node)) this.targets.set(node, anchors.get(node.source));
        else if (node.anchor) anchors.set(node.anchor, node);
      },
    });
  }

  /** Gives `parse` the text as it was written, so that YAML's guesses at types change nothing. */
  scalar<Value>(node: ParsedNode, parse: (text: string) => Value): Value {
    const found = this.resolve(node);
    if (!isScalar(found)) throw refusal("it needs one plain value.");
    if (found.value === null)
      throw refusal(
        found.source === ""
          ? "it has no value. Give it one, or leave the line out."
          : `in YAML, ${found.source} means no value. Put it in quotes, or leave the line out.`,
      );
    return parse(found.source);
  }

  /** A list, or one value with commas in it. */
  scalars<Value>(node: ParsedNode, parse: (text: string) => Value): Value[] {
    const found = this.resolve(node);
    if (isSeq(found)) return found.items.map((item) => this.scalar(item, parse));
    return this.scalar(found, (text) => (text === "" ? [] : text.split(",").map((part) => parse(part.trim()))));
  }

  /** Undefined unless the node is a map. */
  numbersByNumber(node: ParsedNode, parse: (text: string) => number): Record<number, number> | undefined {
    const found = this.resolve(node);
    if (!isMap(found)) return undefined;
    return Object.fromEntries(
      found.items.map(({ key, value }) => [this.scalar(key, parse), this.scalar(value ?? key, parse)]),
    );
  }

  entries<Value>(node: ParsedNode, fields: Fields): Entry<Value>[] {
    const found = this.resolve(node);
    if (!isSeq(found)) throw refusal('it needs a list. Start each entry with "- ", or write [] for none.');
    return found.items.flatMap((item) => this.entry<Value>(item, fields) ?? []);
  }

  entry<Value>(node: ParsedNode, fields: Fields): Entry<Value> | undefined {
    const value: Record<string, unknown> = {};
    const places = new Map<string, ParsedNode>();
    const fill = (): void => this.layers(node, fields).forEach((map) => this.fill(map, fields, value, places));
    if (!this.attempt(node, "", fill)) return undefined;
    for (const [key, { isRequired }] of Object.entries(fields))
      if (isRequired && !places.has(key)) this.problems.add(this.originOf(node), `this entry needs "${key}:".`);
    return { value: value as Value, originOf: (property: string = "") => this.originOf(places.get(property) ?? node) };
  }

  /** The map and those that it merges with "<<". A key in an earlier one wins. */
  private layers(node: ParsedNode, fields: Fields, found: Set<YAMLMap.Parsed> = new Set()): Set<YAMLMap.Parsed> {
    const map = this.resolve(node);
    if (!isMap(map)) throw refusal(`this needs keys and values, such as "${Object.keys(fields)[0]}:".`);
    if (found.has(map)) return found;
    if (found.add(map).size > MERGED_MAX) throw refusal(`"<<" merges over ${MERGED_MAX} maps. Write the values out.`);
    for (const { key, value } of map.items) {
      if (!isScalar(key) || key.source !== "<<" || !value) continue;
      const merged = this.resolve(value);
      for (const one of isSeq(merged) ? merged.items : [merged]) this.layers(one, fields, found);
    }
    return found;
  }

  private fill(
    map: YAMLMap.Parsed,
    fields: Fields,
    values: Record<string, unknown>,
    places: Map<string, ParsedNode>,
  ): void {
    const known = Object.keys(fields);
    const seen = new Set<string>();
    for (const pair of map.items) {
      const typed = isScalar(pair.key) ? pair.key.source : "";
      if (typed === "<<" || TEMPLATE_KEY.test(typed)) continue;
      this.attempt(pair.key, `${quote(typed)}: `, (): void => {
        const key = Object.hasOwn(fields, typed) ? typed : matchName(typed, known);
        if (key === undefined && pair.value && "anchor" in pair.value && pair.value.anchor)
          throw refusal(`there is no such key here. If it only holds an anchor, name it ${quote(`x-${typed}`)}.`);
        if (key === undefined) throw refusal(`there is no such key here. ${suggestName(typed, known)}`);
        if (seen.has(key)) throw refusal('it is given twice. Remove one, or start a new entry with "- ".');
        seen.add(key);
        const { property = key, read } = fields[key]!;
        if (places.has(property)) return;
        places.set(property, pair.key);
        if (!pair.value) throw refusal("it has no value. Give it one, or leave it out.");
        values[property] = read(this, pair.value);
      });
    }
  }

  private attempt(node: ParsedNode, prefix: string, work: () => void): boolean {
    try {
      work();
      return true;
    } catch (caught) {
      if (!(caught instanceof GantryError || caught instanceof InvalidArgumentError)) throw caught;
      this.problems.add(this.originOf(node), prefix + caught.message);
      return false;
    }
  }

  private resolve(node: ParsedNode): ParsedNode {
    const target = isAlias(node) ? this.targets.get(node) : node;
    if (target) return target as ParsedNode;
    throw refusal('a value that starts with "*" names an anchor, and there is none. Put it in quotes.');
  }

  private originOf(node: ParsedNode): string {
    return this.file.originAt(node.range[0]);
  }
}
