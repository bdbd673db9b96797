// Reads a YAML document by tables of fields. It collects every problem with its line, so that one run shows them all.
import { InvalidArgumentError } from "commander";
import { type Alias, isAlias, isMap, isScalar, isSeq, type Node, type ParsedNode, visit } from "yaml";
import { GantryError, quote } from "../../../common/model/errors.js";
import { matchName, suggestName } from "../../../common/model/suggest.js";
import { counted } from "../../../common/util/count-text.js";
import type { YamlFile } from "../../../server/config/yaml-file.js";
import { CommandError } from "../../errors.js";
import { note } from "../../output/output.js";

const PROBLEMS_SHOWN_MAX = 20;
const MERGE_DEPTH_MAX = 8;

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
    if (found.value === null) throw refusal("it has no value. Give it one, or leave the line out.");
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
    if (!this.attempt(node, "", () => this.fill(node, fields, value, places, 0))) return undefined;
    for (const [key, { isRequired }] of Object.entries(fields))
      if (isRequired && !places.has(key)) this.problems.add(this.originOf(node), `this entry needs "${key}:".`);
    return { value: value as Value, originOf: (property: string = "") => this.originOf(places.get(property) ?? node) };
  }

  private fill(
    node: ParsedNode,
    fields: Fields,
    values: Record<string, unknown>,
    places: Map<string, ParsedNode>,
    depth: number,
  ): void {
    const found = this.resolve(node);
    const known = Object.keys(fields);
    if (!isMap(found)) throw refusal(`this needs keys and values, such as "${known[0]}:".`);
    if (depth > MERGE_DEPTH_MAX) throw refusal('"<<" is nested too deeply. Write the values out.');
    const merged = found.items.find(({ key }) => isScalar(key) && key.source === "<<");
    if (merged?.value) this.fill(merged.value, fields, values, places, depth + 1);
    const seen = new Set<string>();
    for (const pair of found.items) {
      if (pair === merged) continue;
      const typed = isScalar(pair.key) ? pair.key.source : "";
      this.attempt(pair.key, `${quote(typed)}: `, (): void => {
        const key = Object.hasOwn(fields, typed) ? typed : matchName(typed, known);
        if (key === undefined) throw refusal(`there is no such key here. ${suggestName(typed, known)}`);
        if (seen.has(key)) throw refusal('it is given twice. Remove one, or start a new entry with "- ".');
        seen.add(key);
        const { property = key, read } = fields[key]!;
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
