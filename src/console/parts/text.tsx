import type { VNode } from "preact";

/** Characters that would be invisible, or would reorder their neighbours. Tabs, line feeds and emoji joiners are fine. */
const UNSEEN = /((?![\t\n]|(?<=\p{Extended_Pictographic}\uFE0F?|\p{Emoji_Modifier})\u200D)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}])/u;

/** Text that somebody else wrote. It cannot hide a character, nor change the direction of what is around it. */
export function UserText({ text }: { text: string }): VNode {
  const mark = (character: string): VNode => (
    <span class="unseen">U+{character.codePointAt(0)!.toString(16).toUpperCase().padStart(4, "0")}</span>
  );
  return <bdi dir="ltr">{text.split(UNSEEN).map((part, index) => (index % 2 === 1 ? mark(part) : part))}</bdi>;
}
