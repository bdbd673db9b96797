import type { VNode } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { go, here } from "../data/route.js";

interface SearchBoxProps {
  label: string;
  text?: string;
  /** Its key in the URL. */
  name?: string;
  instant?: boolean;
  /** Called with the text in the box, which the URL may not have yet. */
  onText?: (text: string) => void;
}

/** Keeps its text in the URL: on Enter, or with `instant` as it is typed. */
export function SearchBox({ label, text = "", name = "q", instant, onText }: SearchBoxProps): VNode {
  const input = useRef<HTMLInputElement>(null);
  const typed = (): string => input.current!.value.trim();
  useEffect(() => {
    const isTyping = instant && document.activeElement === input.current;
    if (!isTyping && typed() !== text) input.current!.value = text;
    onText?.(typed());
  }, [text]);
  const target = (): string => here({ [name]: typed(), message: undefined, live: undefined, before: undefined });
  const submit = (event: Event): void => {
    event.preventDefault();
    go(target());
  };
  const changed = (): void => {
    onText?.(typed());
    if (instant || (text !== "" && typed() === "")) location.replace(target());
  };
  return (
    <form role="search" class="search" onSubmit={submit}>
      <input ref={input} type="search" aria-label={label} placeholder={label} spellcheck={false} onInput={changed} />
      {name === "q" && <kbd aria-hidden="true">/</kbd>}
    </form>
  );
}
