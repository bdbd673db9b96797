/** Parses a filter's SQL-92 condition into an expression tree. A syntax error names its column. */
import { type GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { type Comparison, type Expression, type Numeric, type Substring, toNumeric } from "./expression.js";
import { parseLike } from "./like.js";
import { NAME_HINT, syntaxError, type Token, tokenize } from "./tokenize.js";

const COMPARISONS: readonly Comparison[] = ["=", "<>", "<", "<=", ">", ">="];
const SUBSTRINGS: readonly Substring[] = ["CONTAINS", "STARTSWITH", "ENDSWITH"];
/** LIKE and ESCAPE are missing on purpose: RocketMQ's filters may use them as property names. */
const RESERVED: ReadonlySet<string> = new Set(["AND", "OR", "NOT", "IS", "IN", "BETWEEN", ...SUBSTRINGS]);
const BUILT_IN: ReadonlyMap<string, Expression> = new Map<string, Expression>([
  ["TRUE", { kind: "literal", value: true }],
  ["FALSE", { kind: "literal", value: false }],
  ["NULL", { kind: "literal", value: undefined }],
  ["TAGS", { kind: "tag" }],
  ["ORDER_KEY", { kind: "orderKey" }],
]);
const EXAMPLE_HINT = "A filter is a condition such as: region = 'eu' AND amount > 100";

/**
 * Undefined if `source` holds nothing but space.
 *
 *     or        = and { OR and }
 *     and       = not { AND not }
 *     not       = NOT not | predicate
 *     predicate = operand [ comparison operand | IS [NOT] NULL | [NOT] test ]
 *     test      = BETWEEN operand AND operand | IN "(" literal { "," literal } ")"
 *               | LIKE string [ ESCAPE string ] | ( CONTAINS | STARTSWITH | ENDSWITH ) string
 *     operand   = ( "+" | "-" ) operand | "(" or ")" | literal | name
 */
export function parseSql(source: string): Expression | undefined {
  if (source.length > LIMITS.filterCharacters) {
    const problem = `it is longer than the limit of ${LIMITS.filterCharacters} characters`;
    throw syntaxError(source, LIMITS.filterCharacters, problem, "Shorten it, for example with IN or LIKE.");
  }
  return source.trim() === "" ? undefined : new Parser(source).parse();
}

function keywordOf(token: Token): string {
  if (token.kind === "symbol") return token.text;
  // Only ASCII, since some other letters become ASCII in upper case.
  return token.kind === "word" && /^\w+$/.test(token.text) ? token.text.toUpperCase() : "";
}

function isCondition(expression: Expression): boolean {
  if (expression.kind === "literal") return expression.value === undefined || typeof expression.value === "boolean";
  return !isField(expression) && expression.kind !== "sign";
}

function isField({ kind }: Expression): boolean {
  return kind === "property" || kind === "tag" || kind === "orderKey";
}

function negateIf(negated: boolean, operand: Expression): Expression {
  return negated ? { kind: "not", operand } : operand;
}

/** An expression with its first token, for errors to point at. */
interface Located {
  readonly expression: Expression;
  readonly token: Token;
}

class Parser {
  private readonly source: string;
  private readonly tokens: readonly Token[];
  private index: number = 0;
  private depth: number = 0;

  constructor(source: string) {
    this.source = source;
    this.tokens = tokenize(source);
  }

  parse(): Expression {
    const expression = this.or();
    if (this.next.kind !== "end") throw this.expected("AND, OR or the end");
    return this.asCondition(expression);
  }

  private or(): Located {
    return this.chain("or", (): Located => this.chain("and", (): Located => this.not()));
  }

  /** Flat, so that a long chain costs no depth. */
  private chain(kind: "and" | "or", parseOperand: () => Located): Located {
    const keyword = kind.toUpperCase();
    const first = parseOperand();
    if (keywordOf(this.next) !== keyword) return first;
    const operands = [this.asCondition(first)];
    while (this.accept(keyword)) operands.push(this.asCondition(parseOperand()));
    return { expression: { kind, operands }, token: first.token };
  }

  private not(): Located {
    const token = this.next;
    if (!this.accept("NOT")) {
      const left = this.operand();
      return { expression: this.predicate(left), token: left.token };
    }
    const operand = this.asCondition(this.nested(token, (): Located => this.not()));
    return { expression: { kind: "not", operand }, token };
  }

  private predicate(left: Located): Expression {
    const comparison = COMPARISONS.find((operator: Comparison): boolean => this.accept(operator));
    if (comparison) return this.comparison(left, comparison, this.operand());
    if (this.accept("IS")) {
      const negated = this.accept("NOT");
      this.expect("NULL");
      return negateIf(negated, { kind: "isNull", operand: left.expression });
    }
    const negated = this.accept("NOT");
    if (this.accept("BETWEEN")) return negateIf(negated, this.between(left));
    if (this.accept("IN")) return negateIf(negated, { kind: "in", operand: left.expression, values: this.list() });
    if (this.accept("LIKE")) return negateIf(negated, this.like(left));
    const operator = SUBSTRINGS.find((word: Substring): boolean => this.accept(word));
    if (operator) return { kind: "substring", operator, negated, operand: this.asText(left), text: this.string().text };
    if (negated) throw this.expected("BETWEEN, IN, LIKE, CONTAINS, STARTSWITH or ENDSWITH");
    if (
      !isCondition(left.expression) &&
      this.next.kind !== "end" &&
      !["AND", "OR", ")"].includes(keywordOf(this.next))
    ) {
      throw this.expected("an operator such as =, > or IN", keywordOf(this.next) === "-" ? NAME_HINT : EXAMPLE_HINT);
    }
    return left.expression;
  }

  private comparison(left: Located, operator: Comparison, right: Located): Expression {
    if (operator !== "=" && operator !== "<>") {
      return { kind: "compare", operator, left: this.asNumber(left), right: this.asNumber(right) };
    }
    for (const { expression, token } of [left, right]) {
      if (expression.kind === "literal" && expression.value === undefined) {
        throw this.error(token, "a comparison with NULL is never true", "Use IS NULL or IS NOT NULL.");
      }
    }
    // As a comparison of two properties, region = eu would pass nothing, and the group would skip every message.
    if (isField(left.expression) && right.expression.kind === "property" && this.source[right.token.start] !== "`") {
      const hint = "Write text in single quotes, or put a second property's name in `backticks`.";
      throw this.error(right.token, `${quote(right.expression.name)} could be text or a property`, hint);
    }
    return { kind: "compare", operator, left: left.expression, right: right.expression };
  }

  private between(left: Located): Expression {
    const operand = this.asNumber(left);
    const token = this.next;
    const low = this.asNumber(this.operand());
    this.expect("AND");
    const high = this.asNumber(this.operand());
    if (low.kind === "literal" && high.kind === "literal" && (low.value ?? 0) > (high.value ?? 0)) {
      throw this.error(token, "this range is empty", "Write the lower bound first.");
    }
    return { kind: "between", operand, low, high };
  }

  private list(): (string | Numeric)[] {
    this.expect("(");
    const values: (string | Numeric)[] = [];
    do {
      const { expression, token } = this.operand();
      const value = expression.kind === "literal" ? expression.value : undefined;
      if (value === undefined || typeof value === "boolean") {
        throw this.error(token, "IN takes only text and numbers", "Write text in single quotes: IN ('eu', 'us')");
      }
      values.push(value);
    } while (this.accept(","));
    this.expect(")");
    return values;
  }

  private like(left: Located): Expression {
    const operand = this.asText(left);
    const text = this.string();
    const escape = this.accept("ESCAPE") ? this.string() : undefined;
    if (escape && [...escape.text].length !== 1) {
      throw this.error(escape, "ESCAPE takes one character", "For example: rate LIKE '100!%' ESCAPE '!'");
    }
    const pattern = parseLike(text.text, escape?.text);
    if (!pattern) {
      throw this.error(text, "an escape character escapes nothing", "Follow it with %, _ or a second one.");
    }
    return { kind: "like", operand, pattern };
  }

  private operand(): Located {
    const token = this.next;
    if (this.accept("(")) {
      const inner = this.nested(token, (): Located => this.or());
      this.expect(")");
      return inner;
    }
    if (this.accept("-") || this.accept("+")) {
      const negative = token.text === "-";
      const operand = this.asNumber(this.nested(token, (): Located => this.operand()));
      if (operand.kind !== "literal") return { expression: { kind: "sign", negative, operand }, token };
      const value = toNumeric(operand.value) ?? 0;
      return { expression: { kind: "literal", value: negative ? -value : value }, token };
    }
    if (token.kind === "symbol" || token.kind === "end" || RESERVED.has(keywordOf(token))) {
      throw this.expected("a property or a value");
    }
    this.index++;
    if (token.kind === "string") return { expression: { kind: "literal", value: token.text }, token };
    if (token.kind === "number") return { expression: { kind: "literal", value: toNumeric(token.text) }, token };
    return { expression: BUILT_IN.get(keywordOf(token)) ?? { kind: "property", name: token.text }, token };
  }

  private string(): Token {
    const token = this.next;
    if (token.kind !== "string") throw this.expected("text in single quotes");
    this.index++;
    return token;
  }

  private asCondition({ expression, token }: Located): Expression {
    if (isCondition(expression)) return expression;
    const hint = "Compare it with something, as in region = 'eu'. To choose by tag, write TAGS = 'paid'.";
    throw this.error(token, `${this.show(token)} alone is not a condition`, hint);
  }

  private asNumber({ expression, token }: Located): Expression {
    if (isField(expression) || expression.kind === "sign") return expression;
    const value = expression.kind === "literal" ? toNumeric(expression.value) : undefined;
    if (value !== undefined) return { kind: "literal", value };
    throw this.error(token, "a number is needed here", "Only numbers have an order. Test text with =, IN or LIKE.");
  }

  private asText({ expression, token }: Located): Expression {
    if (isField(expression) || (expression.kind === "literal" && typeof expression.value === "string")) {
      return expression;
    }
    throw this.error(token, "text is needed here", "Name a property, TAGS or ORDER_KEY.");
  }

  private nested(opener: Token, parseInner: () => Located): Located {
    if (++this.depth > LIMITS.filterDepth) {
      throw this.error(opener, `it nests deeper than the limit of ${LIMITS.filterDepth}`, "Use fewer parentheses.");
    }
    const inner = parseInner();
    this.depth--;
    return inner;
  }

  private get next(): Token {
    return this.tokens[this.index] ?? { kind: "end", text: "", start: this.source.length, end: this.source.length };
  }

  private accept(keyword: string): boolean {
    if (keywordOf(this.next) !== keyword) return false;
    this.index++;
    return true;
  }

  private expect(keyword: string): void {
    if (!this.accept(keyword)) throw this.expected(keyword.length === 1 ? quote(keyword) : keyword);
  }

  private expected(wanted: string, hint: string = EXAMPLE_HINT): GantryError {
    return this.error(this.next, `expected ${wanted}, but found ${this.show(this.next)}`, hint);
  }

  private show(token: Token): string {
    return token.kind === "end" ? "the end" : quote(this.source.slice(token.start, token.end));
  }

  private error(token: Token, problem: string, hint: string): GantryError {
    return syntaxError(this.source, token.start, problem, hint);
  }
}
