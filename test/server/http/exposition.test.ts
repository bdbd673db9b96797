import { expect, it } from "vitest";
import { Exposition } from "../../../src/server/http/exposition.js";

it("keeps a metric's samples under one heading, and escapes label values", () => {
  const page = new Exposition();
  page.gauge("a", "First.", { member: 'x"\\\ny' }, 1n);
  page.counter("b_total", "Second.", {}, 0.5);
  page.gauge("a", "First.", { shard: 2, member: "z" }, NaN);
  expect(page.render().split("\n")).toEqual([
    "# HELP a First.",
    "# TYPE a gauge",
    String.raw`a{member="x\"\\\ny"} 1`,
    'a{shard="2",member="z"} NaN',
    "",
    "# HELP b_total Second.",
    "# TYPE b_total counter",
    "b_total 0.5",
    "",
  ]);
});
