/**
 * An error's text, with the places where it names a field or gives a field's value. The text is in the API's terms. The
 * command and the console put their own names and units in those places (`reports/field-names.ts`).
 */

export interface Mention {
  /** Its place in the text. */
  readonly start: number;
  readonly end: number;
  /** As the .proto files or the SDK name it, such as "selection.order_key" or "ackTimeoutMs". */
  readonly field: string;
  /** Set if the text gives this value of the field. Otherwise the text names the field. */
  readonly value?: number | undefined;
}

export interface Wording {
  readonly text: string;
  /** In the order of the text. */
  readonly mentions: readonly Mention[];
}

export type Words = string | Wording;

export function wordingOf(given: Words): Wording {
  return typeof given === "string" ? { text: given, mentions: [] } : given;
}

export function fieldName(field: string, text: string = field): Wording {
  return { text, mentions: [{ start: 0, end: text.length, field }] };
}

export function fieldValue(field: string, value: number | bigint, text: string = String(value)): Wording {
  return { text, mentions: [{ start: 0, end: text.length, field, value: Number(value) }] };
}

export function joinWords(parts: readonly Words[], separator: string = ""): Wording {
  let text = "";
  const mentions: Mention[] = [];
  for (const [index, part] of parts.map(wordingOf).entries()) {
    if (index > 0) text += separator;
    for (const one of part.mentions)
      mentions.push({ ...one, start: text.length + one.start, end: text.length + one.end });
    text += part.text;
  }
  return { text, mentions };
}

/** A template that keeps its parts' mentions: words`${fieldName("until_ms")} is missing.` */
export function words(literals: TemplateStringsArray, ...parts: readonly Words[]): Wording {
  return joinWords(literals.flatMap((literal, index) => [literal, parts[index] ?? ""]));
}
