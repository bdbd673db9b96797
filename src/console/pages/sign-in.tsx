import type { VNode } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { session } from "../data/session.js";

export function SignIn(): VNode {
  const input = useRef<HTMLInputElement>(null);
  useEffect(() => input.current!.focus(), []);
  const submit = (event: Event): void => {
    event.preventDefault();
    session.use(input.current!.value.trim());
  };
  return (
    <main class="sign-in">
      <form class="card padded" onSubmit={submit}>
        <img src="icon.svg" alt="" width={40} height={40} />
        <h1>Sign in to Gantry</h1>
        {session.token && (
          <p class="problem" role="alert">
            The token is wrong, has expired or has been revoked.
          </p>
        )}
        <label>
          Token
          <input
            ref={input}
            type="password"
            required
            pattern="\s*[!-~]+\s*"
            title="A token has no spaces or accents."
            autocomplete="current-password"
          />
        </label>
        <button class="primary">Sign in</button>
        <p class="muted">
          An admin makes one with <code>gantry token create</code>. It stays in this tab until you close it.
        </p>
        {!isSecureContext && (
          <p class="problem">This connection has no TLS, so the token crosses the network in the clear.</p>
        )}
      </form>
    </main>
  );
}
