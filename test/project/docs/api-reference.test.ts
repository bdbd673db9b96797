import { expect, it } from "vitest";
import { apiReference } from "../../../scripts/api-reference.js";
import * as v1 from "../../../src/client/v1/index.js";
import { readPage } from "./pages.js";

it("is current: run `npm run generate` if not", async () => {
  expect(readPage("docs/api.md").text).toBe(await apiReference());
});

it("has every call and field", () => {
  const sections = new Map(
    readPage("docs/api.md")
      .text.split(/^### /m)
      .map((section) => [section.split("\n")[0], section]),
  );
  for (const desc of Object.values<unknown>(v1) as (typeof v1.Admin | typeof v1.TopicSchema)[]) {
    if (desc.kind === "service")
      for (const { name } of desc.methods) expect(sections.has(`${desc.name}/${name}`)).toBe(true);
    if (desc.kind !== "message") continue;
    const section = sections.get(desc.typeName.replace("gantry.v1.", ""));
    for (const { name, number } of desc.fields) expect(section).toContain(`\`${name}\` = ${number},`);
  }
});
