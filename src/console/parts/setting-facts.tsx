import type { VNode } from "preact";
import { currentValue, type Setting } from "../../common/model/settings.js";
import { settingText } from "../data/setting-text.js";
import { UserText } from "./text.js";

/** The settings of a topic or a group by label, for `Facts`. Each has its value and what it means. */
export function settingFacts(settings: readonly Setting[], message: object): Record<string, VNode> {
  const facts: Record<string, VNode> = {};
  for (const setting of settings) {
    const value = currentValue(setting, message);
    if (value === undefined) continue;
    facts[setting.label] = (
      <>
        <UserText text={settingText(setting, value)} />
        <br />
        <small class="muted">{setting.help}</small>
      </>
    );
  }
  return facts;
}
