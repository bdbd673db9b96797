import type { ComponentChildren, VNode } from "preact";
import { useEffect } from "preact/hooks";
import type { GantryError } from "../../common/model/errors.js";
import { aimed } from "../data/commands.js";
import type { Tone } from "../data/diagnosis.js";
import type { Loaded } from "../data/use-query.js";
import { UserText } from "./text.js";

export interface Parent {
  children?: ComponentChildren;
}

interface PageProps extends Parent {
  title: string;
  above?: ComponentChildren;
  note?: ComponentChildren;
  actions?: ComponentChildren;
}

export function PageFrame({ title, above, note, actions, children }: PageProps): VNode {
  useEffect(() => void (document.title = `${title} · Gantry`), [title]);
  return (
    <>
      <header class="page-head">
        <div>
          {above && <div class="crumbs">{above}</div>}
          <h1>{title}</h1>
          {note && <p class="muted">{note}</p>}
        </div>
        <div class="actions">{actions}</div>
      </header>
      {children}
    </>
  );
}

export function Card({ title, actions, children }: Parent & { title?: string; actions?: ComponentChildren }): VNode {
  return (
    <section class="card" aria-label={title}>
      {title && (
        <header>
          <h2>{title}</h2>
          <div class="actions">{actions}</div>
        </header>
      )}
      {children}
    </section>
  );
}

export function Badge({ tone = "plain", children }: Parent & { tone?: Tone }): VNode {
  return <span class={`badge ${tone}`}>{children}</span>;
}

/** Label and value. An entry without a value is left out. */
export function Facts({
  of,
  look = "facts",
}: {
  of: Record<string, ComponentChildren>;
  look?: "facts" | "stats";
}): VNode {
  const shown = Object.entries(of).filter(([, value]) => value);
  return (
    <dl class={look}>
      {shown.map(([label, value]) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

export function Tabs({
  tabs,
  current,
  hrefOf,
}: {
  tabs: Record<string, string>;
  current: string;
  hrefOf: (tab: string) => string;
}): VNode {
  return (
    <nav class="tabs" aria-label="Views">
      {Object.entries(tabs).map(([tab, label]) => (
        <a key={tab} href={hrefOf(tab)} aria-current={tab === current ? "page" : undefined}>
          {label}
        </a>
      ))}
    </nav>
  );
}

export function Empty({ title, command, children }: Parent & { title: string; command?: string }): VNode {
  return (
    <div class="empty">
      <strong>{title}</strong>
      <p>{children}</p>
      {command && <code>{command}</code>}
    </div>
  );
}

export function NoMatch(): VNode {
  return <Empty title="Nothing matches">Shorten the text, or clear it.</Empty>;
}

export function Problem({ error, children }: Parent & { error: GantryError }): VNode {
  return (
    <div class="problem" role="alert">
      <strong>
        <UserText text={error.reason} />
      </strong>{" "}
      <UserText text={aimed(error.hint)} /> {children}
    </div>
  );
}

/** Renders a value once it has loaded. If the latest load failed, the error is shown above it. */
export function When<Value>({
  loaded,
  children,
}: {
  loaded: Loaded<Value>;
  children: (value: Value) => ComponentChildren;
}): VNode {
  const { value, error } = loaded;
  const isGone = error?.code.endsWith("_NOT_FOUND") || error?.code === "PERMISSION_DENIED";
  return (
    <>
      {error && (
        <Problem error={error}>{value !== undefined && !isGone && "What is shown may be out of date."}</Problem>
      )}
      {value !== undefined && !isGone && children(value)}
      {value === undefined && !error && (
        <p class="loading" role="status">
          Loading…
        </p>
      )}
    </>
  );
}
