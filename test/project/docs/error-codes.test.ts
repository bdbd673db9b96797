import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { isTransient } from "../../../src/client/connection/failures.js";
import { ERROR_STATUS, type ErrorCode, GantryError } from "../../../src/common/model/errors.js";
import { PROJECT_ROOT } from "../../support/gantry-process.js";

const rows = readFileSync(join(PROJECT_ROOT, "docs/errors.md"), "utf8")
  .split("\n")
  .filter((line) => line.startsWith("| `"))
  .map((line) => {
    const [, code, cause, retry, nextStep, status] = line.split("|").map((cell) => cell.trim().replaceAll("`", ""));
    return { code: code as ErrorCode, cause, retry, nextStep, status };
  });

it("the table of error codes has each code once, with its gRPC status", () => {
  expect(rows.map(({ code, status }) => [code, status]).sort()).toEqual(Object.entries(ERROR_STATUS).sort());
});

it("each row has a cause and a next step, and says that the SDK retries exactly where it does", () => {
  const sentence = expect.stringMatching(/^[A-Z].*\.$/);
  for (const row of rows) {
    const retry = isTransient(new GantryError(row.code, "")) ? "automatic" : expect.stringMatching(/^(later|no)$/);
    expect(row).toMatchObject({ cause: sentence, nextStep: sentence, retry });
  }
});
