/**
 * An action often removes or disables the control that started it, and the browser would then drop the keyboard's focus.
 * This hands it to a control with the same words nearby, or else to the part of the page where the control was.
 */
export function keepFocus(): void {
  let last: { control: HTMLElement; words: string | null; ancestors: HTMLElement[] } | undefined;
  let standIn: HTMLElement | undefined;
  addEventListener("pointerdown", () => (last = undefined));
  addEventListener("hashchange", ({ oldURL, newURL }) => {
    if (oldURL.split("?")[0] !== newURL.split("?")[0]) last = undefined;
  });
  addEventListener("focusin", ({ target }) => {
    const control = target as HTMLElement;
    if (control === standIn || control.closest("dialog")) return;
    const ancestors: HTMLElement[] = [];
    for (let up = control.parentElement; up?.closest("main"); up = up.parentElement) ancestors.push(up);
    last = { control, words: control.textContent, ancestors };
  });
  const restore = (): void => {
    if (!last || (last.control.isConnected && !last.control.matches(":disabled"))) return;
    if (![document.body, standIn, last.control].includes(document.activeElement as HTMLElement)) return;
    const { words, ancestors } = last;
    const around = ancestors.find((ancestor) => ancestor.isConnected);
    if (!around || document.querySelector("dialog[open]")) return;
    const twin = [...around.querySelectorAll<HTMLElement>("button:enabled, a")].find(
      (one) => one.textContent === words,
    );
    if (!twin) (standIn = around).tabIndex = -1;
    (twin ?? around).focus({ preventScroll: true });
  };
  new MutationObserver(restore).observe(document.body, {
    childList: true,
    subtree: true,
    attributeFilter: ["disabled"],
  });
}
