const TOKEN_KEY = "gantry.token";

/** The token stays with this tab. It is not a cookie, so a request from another site cannot carry it. */
class Session {
  token: string = sessionStorage.getItem(TOKEN_KEY) ?? "";
  needsSignIn: boolean = false;
  onChange: (() => void) | undefined;

  /** An empty token signs out. */
  use(token: string): void {
    this.token = token;
    sessionStorage.setItem(TOKEN_KEY, token);
    this.needsSignIn = false;
    this.onChange?.();
  }

  refused(): void {
    this.needsSignIn = true;
    this.onChange?.();
  }
}

export const session: Session = new Session();
