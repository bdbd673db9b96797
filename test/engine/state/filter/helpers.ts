import { expect } from "vitest";
import { compileFilter, type FilterSubject } from "../../../../src/engine/state/filter/compile-filter.js";
import { GantryError } from "../../../../src/common/model/errors.js";

export function sql(text: string) {
  return { tags: [] as string[], sql: text };
}

export function subject(properties: Record<string, string | undefined>, tag = "", orderKey = ""): FilterSubject {
  const byName = new Map(Object.entries(properties));
  return { tag, orderKey, property: (name) => byName.get(name) };
}

export function passes(text: string, message: FilterSubject): boolean {
  return compileFilter(sql(text))!(message);
}

/** A condition is unknown when neither it nor its negation passes. */
export function truthOf(text: string, message: FilterSubject): boolean | undefined {
  if (passes(text, message)) return true;
  return passes(`NOT (${text}\n)`, message) ? false : undefined;
}

export function refusal(filter: ReturnType<typeof sql>): GantryError {
  try {
    compileFilter(filter);
  } catch (error) {
    expect(error).toBeInstanceOf(GantryError);
    expect(error).toMatchObject({ code: "INVALID_FILTER", hint: expect.stringMatching(/\w/) });
    return error as GantryError;
  }
  throw new Error(`The filter was accepted: ${JSON.stringify(filter)}`);
}
