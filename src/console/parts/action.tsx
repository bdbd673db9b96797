import type { VNode } from "preact";
import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { GantryError } from "../../common/model/errors.js";
import { refresh } from "../data/use-query.js";
import { type Parent, Problem } from "./layout.js";

interface ActionProps extends Parent {
  label: string;
  title: string;
  look?: "primary" | "danger";
  /** The confirming button. Default: the label. */
  verb?: string;
  /** The text that the user must type to confirm. */
  typed?: string;
  /** Resolves with what to tell the user. */
  run: (form: FormData) => Promise<string>;
}

const NOTICE_MS = 6000;
let noticeTimer: number | undefined;

function notify(text: string): void {
  const notice = document.getElementById("notice")!;
  notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), NOTICE_MS);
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
}: ActionProps & { onClose: () => void }): VNode {
  const dialog = useRef<HTMLDialogElement>(null);
  const titleId = useId();
  const [{ busy, error }, setState] = useState<{ busy?: boolean; error?: GantryError }>({});
  const [confirmation, setConfirmation] = useState("");
  useLayoutEffect(() => dialog.current!.showModal(), []);
  const submit = async (form: HTMLFormElement): Promise<void> => {
    setState({ busy: true });
    try {
      notify(await run(new FormData(form)));
      dialog.current?.close();
    } catch (caught) {
      setState({ error: GantryError.from(caught) });
    }
    refresh();
  };
  const onSubmit = (event: Event): void => {
    event.preventDefault();
    if (!busy) void submit(event.target as HTMLFormElement);
  };
  return (
    <dialog ref={dialog} aria-labelledby={titleId} onClose={onClose}>
      <form onSubmit={onSubmit}>
        <h2 id={titleId}>{title}</h2>
        {children}
        {typed && (
          <label>
            <span>
              Type <code>{typed}</code> to confirm
            </span>
            <input autocomplete="off" onInput={(event) => setConfirmation(event.currentTarget.value.trim())} />
          </label>
        )}
        {error && (
          <Problem error={error}>
            {error.outcomeUnknown && "It may still have been done: check before you try again."}
          </Problem>
        )}
        <div class="actions">
          <button type="button" onClick={() => dialog.current!.close()}>
            Cancel
          </button>
          <button
            class={look === "danger" ? "primary danger" : "primary"}
            disabled={busy || confirmation !== (typed ?? "")}
          >
            {verb}
          </button>
        </div>
      </form>
    </dialog>
  );
}

/** A button that changes something. It first opens a dialog, which holds its children. */
export function ActionButton(props: ActionProps): VNode {
  const [open, setOpen] = useState(false);
  return (
    <>
      <button class={props.look} onClick={() => setOpen(true)}>
        {props.label}
      </button>
      {open && <Dialog {...props} onClose={() => setOpen(false)} />}
    </>
  );
}

export function field(form: FormData, name: string): string {
  return (form.get(name) as string | null) ?? "";
}
