// Holds the SDK and the server to every setting that topic.proto and group.proto declare.
import { describe, expect, it } from "vitest";
import type { Admin } from "../../../src/client/index.js";
import { GROUP_SETTINGS, type Setting, TOPIC_SETTINGS } from "../../../src/common/model/settings.js";
import { failure, setUp } from "../harness.js";

/** A valid value that is not the default. */
function otherValue({ kind, defaultValue, choices, min, max }: Setting): unknown {
  if (kind === "choice") return choices.find((word) => word !== defaultValue);
  if (kind === "boolean") return !defaultValue;
  if (kind === "numbers") return [min, max];
  return (defaultValue as number) + ((defaultValue as number) < max ? 1 : -1);
}

function valuesOutOfBounds({ kind, min, max, maxCount }: Setting): [unknown, string][] {
  const numbers: [number, string][] = [];
  if (min > 0) numbers.push([min - 1, "INVALID_ARGUMENT"]);
  if (max < Number.MAX_SAFE_INTEGER) numbers.push([max + 1, "LIMIT_EXCEEDED"]);
  if (kind !== "numbers") return numbers;
  return [
    ...numbers.map(([value, code]): [unknown, string] => [[value], code]),
    [Array(maxCount + 1).fill(min), "LIMIT_EXCEEDED"],
  ];
}

describe.each([
  {
    owner: "topic",
    settings: TOPIC_SETTINGS,
    create: (admin: Admin, name: string, given: object) => admin.createTopic({ name, ...given }),
    update: (admin: Admin, name: string, given: object) => admin.updateTopic({ name, ...given }),
  },
  {
    owner: "group",
    settings: GROUP_SETTINGS,
    create: (admin: Admin, name: string, given: object) => admin.createGroup({ name, topic: "t", ...given }),
    update: (admin: Admin, name: string, given: object) => admin.updateGroup({ name, topic: "t", ...given }),
  },
])("each setting of a $owner", ({ owner, settings, create, update }) => {
  it("has its default, is stored, is compared, and changes only as declared", async () => {
    const { admin } = await setUp();
    for (const setting of settings.filter(({ kind }) => kind !== "text")) {
      const { key, field, defaultValue, change } = setting;
      const [usual, other] = [{ [key]: defaultValue }, { [key]: otherValue(setting) }];
      const refusal = (code: string) => ({ code, reason: expect.stringContaining(field.name) });
      expect(await create(admin, `${key}-other`, other)).toMatchObject(other);
      expect(await create(admin, key, {})).toMatchObject(usual);
      expect(await create(admin, key, usual)).toMatchObject({ created: false });
      expect(await failure(create(admin, key, other))).toMatchObject({
        ...refusal(`${owner.toUpperCase()}_EXISTS`),
        hint: expect.stringContaining(change === "never" ? "delete it first" : "update"),
      });

      if (change === "never") {
        expect(await failure(update(admin, key, other))).toMatchObject(refusal("INVALID_ARGUMENT"));
        continue;
      }
      await update(admin, key, other);
      expect(await update(admin, key, {})).toMatchObject(other);
      if (change === "any") expect(await update(admin, key, usual)).toMatchObject(usual);
      else expect(await failure(update(admin, key, usual))).toMatchObject(refusal("INVALID_ARGUMENT"));
    }
  });

  it("is refused just outside its bounds", async () => {
    const { admin } = await setUp();
    const cases = settings.flatMap((setting) =>
      valuesOutOfBounds(setting).map(([value, code]) => ({ ...setting, value, code })),
    );
    expect(cases.length).toBeGreaterThan(0);
    for (const { key, field, value, code } of cases) {
      const error = await failure(create(admin, "a", { [key]: value }));
      expect(error).toMatchObject({ code, reason: expect.stringContaining(field.name) });
    }
  });
});
