import type { ComponentChildren, VNode } from "preact";
import { useMemo, useState } from "preact/hooks";
import { hexDump, indentJson, isJson, PREVIEW_BYTES, previewOf, textOf } from "../data/body.js";
import { size } from "../data/format.js";
import { UserText } from "./text.js";

const SHOWN_BYTES_MAX = 64 * 1024;

export function BodyPreview({ body }: { body: Uint8Array }): VNode {
  const text = previewOf(body);
  const binary = body.length < PREVIEW_BYTES ? `${size(body.length)} of binary data` : "Binary data";
  if (!text) return <span class="muted">{body.length === 0 ? "Empty" : binary}</span>;
  return (
    <span class="mono">
      <UserText text={text} />
    </span>
  );
}

function download(body: Uint8Array, name: string): void {
  const href = URL.createObjectURL(new Blob([body.slice()], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href));
}

/** The views that suit a body, the best first. */
function viewsOf(body: Uint8Array): Record<string, () => ComponentChildren> {
  const start = body.subarray(0, SHOWN_BYTES_MAX);
  const fullText = textOf(body);
  const shownText = new TextDecoder("utf-8", { ignoreBOM: true }).decode(start);
  const text = (): VNode => <UserText text={shownText} />;
  const hex = (): string => hexDump(start);
  if (fullText === undefined) return { Hex: hex, Text: text };
  if (!isJson(fullText)) return { Text: text, Hex: hex };
  const json = (): ComponentChildren =>
    indentJson(shownText).map(({ kind, text }) =>
      kind === "syntax" ? (
        text
      ) : (
        <span class={`json-${kind}`}>
          <UserText text={text} />
        </span>
      ),
    );
  return { JSON: json, Text: text, Hex: hex };
}

export function BodyView({ body, id }: { body: Uint8Array; id: string }): VNode {
  const views = useMemo(() => viewsOf(body), [id]);
  const [view, setView] = useState(Object.keys(views)[0]!);
  const content = useMemo(views[view]!, [id, view]);
  return (
    <div class="body">
      <div class="toolbar">
        <div class="switch" role="group" aria-label="Show the body as">
          {Object.keys(views).map((name) => (
            <button key={name} aria-pressed={name === view} onClick={() => setView(name)}>
              {name}
            </button>
          ))}
        </div>
        <span class="muted grow">
          {body.length > SHOWN_BYTES_MAX && `The first ${size(SHOWN_BYTES_MAX)} of `}
          {size(body.length)}
        </span>
        <button onClick={() => download(body, `${id}.bin`)}>Download</button>
      </div>
      <pre tabIndex={0} aria-label="Body">
        {content}
      </pre>
    </div>
  );
}
