import type { VNode } from "preact";
import { useState } from "preact/hooks";

const COPIED_MS = 2000;

export function CopyButton({ label, text }: { label: string; text: () => string }): VNode {
  const [isCopied, setCopied] = useState(false);
  const copy = async (): Promise<void> => {
    await navigator.clipboard.writeText(text());
    setCopied(true);
    setTimeout(() => setCopied(false), COPIED_MS);
  };
  // Browsers keep the clipboard from a page that came without TLS from another machine.
  const offer = (): void => void prompt("Copy it from here:", text());
  return (
    <button type="button" aria-live="polite" onClick={() => void copy().catch(offer)}>
      {isCopied ? "Copied" : label}
    </button>
  );
}

export function CopyLink(): VNode {
  return <CopyButton label="Copy link" text={() => location.href} />;
}
