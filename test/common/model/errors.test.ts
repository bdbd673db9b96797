import { expect, it } from "vitest";
import { quote } from "../../../src/common/model/errors.js";

it("quotes a text whole while it fits", () => {
  expect(["", 'a"\n\u202e', "a".repeat(140)].map(quote)).toEqual(['""', '"a\\"\\n\\u202e"', `"${"a".repeat(140)}"`]);
});

it.each(["a", "\0", "\\", "\\u", '"', "\u202e", "\ud800", "😀"])("cuts many of %j after escaping them", (odd) => {
  for (let lead = 0; lead < 7; lead++) {
    const text = "x".repeat(lead) + odd.repeat(141);
    const quoted = quote(text);
    expect(quoted).toMatch(/^".{135,140}…"$/);
    const kept = JSON.parse(quoted).slice(0, -1);
    expect([...kept]).toEqual([...text].slice(0, [...kept].length));
  }
});
