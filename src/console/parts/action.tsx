import type { VNode } from "preact";
import { useEffect, useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { GantryError } from "../../common/model/errors.js";
import { renameFields } from "../../common/model/reports/field-names.js";
import { GROUP_SETTINGS, type Setting, TOPIC_SETTINGS } from "../../common/model/settings.js";
import { refresh } from "../data/use-query.js";
import { type Parent, Problem } from "./layout.js";

interface ActionProps extends Parent {
  /** Whether the caller may do it. Otherwise there is no button. */
  allowed: boolean;
  label: string;
  title: string;
  look?: "primary" | "danger";
  /** The confirming button. Default: the label. */
  verb?: string;
  /** The text that the user must type to confirm. */
  typed?: string;
  /** Resolves with what to tell the user: a passing notice, or content that stays in the dialog until it is closed. */
  run: (form: FormData) => Promise<string | VNode>;
}

const SETTINGS: readonly Setting[] = [...TOPIC_SETTINGS, ...GROUP_SETTINGS];
const LATE_FAILURES_MAX = 3;
const NOTICE_MS = 6000;
let noticeTimer: number | undefined;

function notify(text: string): void {
  const notice = document.getElementById("notice")!;
  notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), NOTICE_MS);
}

/** An action that changed nothing throws this, so that its reason stays on the screen as a refusal does. */
export function notDone(reason: string, hint?: string): GantryError {
  return new GantryError("INVALID_ARGUMENT", reason, { hint });
}

/** Names a setting as its form does. */
function withLabels({ code, wording, hint }: GantryError): GantryError {
  const labelOf = (flag: string): string | undefined => SETTINGS.find((setting) => setting.flag === flag)?.label;
  return new GantryError(code, renameFields(wording.reason, labelOf), { hint });
}

function Refusal({ error }: { error: GantryError }): VNode {
  return (
    <Problem error={withLabels(error)}>
      {error.outcomeUnknown && "It may still have been done: check before you try again."}
    </Problem>
  );
}

function Dialog({
  label,
  title,
  look,
  verb = label,
  typed,
  run,
  children,
  onClose,
  onLateFailure,
}: ActionProps & { onClose: () => void; onLateFailure: (error: GantryError) => void }): VNode {
  const dialog = useRef<HTMLDialogElement>(null);
  const titleId = useId();
  const [{ busy, error, result }, setState] = useState<{ busy?: boolean; result?: VNode; error?: GantryError }>({});
  const [confirmation, setConfirmation] = useState("");
  useLayoutEffect(() => dialog.current!.showModal(), []);
  useLayoutEffect(() => {
    if (result) dialog.current!.querySelector("button")!.focus();
    if (error) dialog.current!.querySelector(".actions")!.scrollIntoView({ block: "nearest" });
  }, [result, error]);
  const submit = async (form: HTMLFormElement): Promise<void> => {
    setState({ busy: true });
    try {
      const outcome = await run(new FormData(form));
      if (typeof outcome === "string") {
        notify(outcome);
        dialog.current?.close();
      } else setState({ result: outcome });
    } catch (caught) {
      if (dialog.current?.open) setState({ error: GantryError.from(caught) });
      else onLateFailure(GantryError.from(caught));
    }
    refresh();
  };
  const onSubmit = (event: Event): void => {
    event.preventDefault();
    if (!busy && !result) void submit(event.target as HTMLFormElement);
  };
  return (
    <dialog ref={dialog} aria-labelledby={titleId} onClose={onClose}>
      <form onSubmit={onSubmit}>
        <h2 id={titleId}>{title}</h2>
        {result ?? children}
        {typed && (
          <label>
            <span>
              Type <code>{typed}</code> to confirm
            </span>
            <input autocomplete="off" onInput={(event) => setConfirmation(event.currentTarget.value.trim())} />
          </label>
        )}
        {error && <Refusal error={error} />}
        <div class="actions">
          <button type="button" onClick={() => dialog.current!.close()}>
            {busy || result ? "Close" : "Cancel"}
          </button>
          {!result && (
            <button
              class={look === "danger" ? "primary danger" : "primary"}
              aria-disabled={busy}
              disabled={confirmation !== (typed ?? "")}
            >
              {verb}
            </button>
          )}
        </div>
      </form>
    </dialog>
  );
}

let openDialog: (action: ActionProps) => void;

/**
 * Holds the open dialog. It is outside the pages, so a dialog and its refusal stay when the row that opened it goes.
 * A request that fails after its dialog was closed is shown until it is dismissed.
 */
export function Dialogs({ page }: { page: string }): VNode {
  const [action, setAction] = useState<ActionProps & { key: number }>();
  const [late, setLate] = useState<readonly { title: string; error: GantryError }[]>([]);
  openDialog = (opened) => setAction({ ...opened, key: performance.now() });
  useEffect(() => setAction(undefined), [page]);
  return (
    <>
      {action && (
        <Dialog
          {...action}
          onClose={() => setAction((current) => (current === action ? undefined : current))}
          onLateFailure={(error) =>
            setLate((all) => [...all.slice(1 - LATE_FAILURES_MAX), { title: action.verb ?? action.label, error }])
          }
        />
      )}
      {late.length > 0 && (
        <div class="card late-failures">
          {late.map(({ title, error }, index) => (
            <div key={index}>
              <h2>“{title}” failed</h2>
              <Refusal error={error} />
            </div>
          ))}
          <button onClick={() => setLate([])}>Dismiss</button>
        </div>
      )}
    </>
  );
}

/** A button that changes something. It first opens a dialog, which holds its children as they were at the click. */
export function ActionButton(props: ActionProps): VNode | null {
  if (!props.allowed) return null;
  return (
    <button class={props.look} onClick={() => openDialog(props)}>
      {props.label}
    </button>
  );
}

export function field(form: FormData, name: string): string {
  return (form.get(name) as string | null) ?? "";
}

export function textsOf(form: FormData): Record<string, string> {
  return Object.fromEntries(form) as Record<string, string>;
}

/** Words with commas between them. */
export function listIn(text: string): string[] {
  return text
    .split(",")
    .map((word) => word.trim())
    .filter(Boolean);
}
