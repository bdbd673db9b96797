import { expect, it } from "vitest";
import { errorFromProto, errorToProto } from "../../../src/common/model/encoding/error-proto.js";
import { GantryError, quote, withOutcome } from "../../../src/common/model/errors.js";
import { errorFromStatus, errorToStatus } from "../../../src/common/rpc/status.js";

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

it("keeps the refused field across a hop, but not the fact that a connection failed", () => {
  const error = withOutcome(new GantryError("UNAVAILABLE", "Any text.", { field: "tag", unreachable: "tls" }), true);
  expect(error).toMatchObject({ field: "tag", unreachable: "tls" });
  for (const passed of [errorFromProto(errorToProto(error)), errorFromStatus(errorToStatus(error), "127.0.0.1:1")]) {
    expect([passed.field, passed.unreachable]).toEqual(["tag", undefined]);
  }
});
