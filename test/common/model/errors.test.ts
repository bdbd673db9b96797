import { Metadata, status } from "@grpc/grpc-js";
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

it.each(["Stream refused by server", "Write error: Stream closed with error code NGHTTP2_REFUSED_STREAM"])(
  "a call that ends with %j is known not to have been processed",
  (details) => {
    const error = errorFromStatus({ code: status.UNAVAILABLE, details, metadata: new Metadata() }, "127.0.0.1:1");
    expect(error).toMatchObject({ code: "UNAVAILABLE", retryable: true, outcomeUnknown: false });
  },
);
