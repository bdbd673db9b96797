import { render } from "preact";
import { session } from "./data/session.js";
import { SignIn } from "./pages/sign-in.js";
import { applyTheme, Shell } from "./shell.js";
import { keepFocus } from "./parts/keep-focus.js";

function show(): void {
  applyTheme();
  // A new token remounts the console, so nothing loaded with the previous token stays on the page.
  render(session.needsSignIn ? <SignIn /> : <Shell key={session.token} />, document.getElementById("app")!);
}

addEventListener("keydown", (event: KeyboardEvent) => {
  const search = document.querySelector<HTMLInputElement>("input[type=search]");
  if (event.key !== "/" || !search || (event.target as Element).closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  search.select();
  search.focus();
});

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
keepFocus();
session.onChange = show;
show();
