import type { VNode } from "preact";

/** Characters that would be invisible, or would reorder their neighbours. Tabs, line feeds and emoji joiners are fine. */
const UNSEEN = /((?![\t\n]|(?<=\p{Extended_Pictographic}\uFE0F?|\p{Emoji_Modifier})\u200D)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}])/u;

/** Tens of thousands of boxes would freeze the page, so past this many the characters are written as plain text. */
const BOXES_MAX = 200;

function numberOf(character: string): string {
  return `U+${character.codePointAt(0)!.toString(16).toUpperCase().padStart(4, "0")}`;
}

/** Text that somebody else wrote. It cannot hide a character, nor change the direction of what is around it. */
export function UserText({ text }: { text: string }): VNode {
  const parts = text.split(UNSEEN);
  const rest = parts.splice(2 * BOXES_MAX).map((part, index) => (index % 2 === 1 ? `[${numberOf(part)}] ` : part));
  return (
    <bdi dir="ltr">
      {parts.map((part, index) => (index % 2 === 1 ? <span class="unseen">{numberOf(part)}</span> : part))}
      {rest.join("")}
    </bdi>
  );
}
