import type { Locator, Page } from "playwright-core";
import { expect } from "vitest";

/** What a user does and sees on the page that `current` returns. */
export function actionsOn(current: () => Page) {
  const button = (name: string, within: Page | Locator = current()) =>
    within.getByRole("button", { name, exact: true });
  const textOf = async (selector = "main") =>
    (await current().locator(selector).allInnerTexts()).join("\n").replace(/\s+/g, " ");
  const shows = (text: string, selector = "main") => expect.poll(() => textOf(selector)).toContain(text);
  async function confirm(name: string, verb = name) {
    await button(name).first().click();
    await button(verb, current().getByRole("dialog")).click();
    await current().getByRole("dialog").waitFor({ state: "detached" });
  }
  return { button, textOf, shows, confirm };
}
