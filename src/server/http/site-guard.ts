import { isIP } from "node:net";
import { hostname } from "node:os";
import { GantryError, quote } from "../../common/model/errors.js";
import { isLoopback } from "../../common/rpc/address.js";

function nameIn(url: string): string {
  return URL.canParse(url) ? new URL(url).hostname.replace(/^\[|[\].]$/g, "") : "";
}

/** Browsers never look up a name under "localhost": they go to loopback. */
function isLocalToBrowser(name: string): boolean {
  return isLoopback(name) || name.endsWith(".localhost");
}

/** Keeps the pages of other sites from using a visitor's browser to reach this port. */
export class SiteGuard {
  readonly onLoopback: boolean;
  private readonly given: ReadonlySet<string>;
  private readonly own: ReadonlySet<string>;

  /**
   * `origins`: the other sites whose pages may call the API. `needsTls`: callers show tokens, and the user has not
   * allowed plaintext.
   */
  constructor(
    boundHost: string,
    names: readonly string[],
    private readonly origins: readonly string[],
    private readonly needsTls: boolean,
  ) {
    this.onLoopback = isLoopback(boundHost);
    this.given = new Set(names.map((name: string): string => name.toLowerCase()));
    this.own = new Set([boundHost.toLowerCase(), ...(this.onLoopback ? [] : [hostname().toLowerCase()])]);
  }

  /** Any site can point a name of its own at this machine. It cannot do that with an IP address or with localhost. */
  checkHost(host: string = ""): void {
    const name = nameIn(`http://${host}`);
    if (isIP(name) || isLocalToBrowser(name) || this.own.has(name) || this.given.has(name)) return;
    throw new GantryError("PERMISSION_DENIED", `This server does not answer to the name ${quote(name)}.`, {
      hint: "Use its IP address, or start it with that name in --http-hosts.",
    });
  }

  /**
   * A proxy may serve the console without TLS. The console's first call has no token, so this refuses the page before
   * it asks the user for one.
   */
  checkEncrypted(origin: string | undefined): void {
    if (!this.needsTls || !origin?.startsWith("http://") || isLocalToBrowser(nameIn(origin))) return;
    throw new GantryError("PERMISSION_DENIED", `A page of ${quote(origin)} would send your token without TLS.`, {
      hint: "Open the page with https://. If the network itself is encrypted, start the server with --allow-plaintext.",
    });
  }

  isListed(origin: string | undefined): origin is string {
    return origin !== undefined && this.origins.includes(origin);
  }

  /** Browsers send an Origin with every POST, and other clients send none. */
  checkOrigin(origin: string | undefined, host: string | undefined): void {
    if (origin === undefined || origin.replace(/^https?:\/\//, "") === host?.toLowerCase()) return;
    // A proxy may have replaced the Host. Another port of an allowed name is another site, so it has to be the usual one.
    if (this.given.has(nameIn(origin)) && new URL(origin).port === "") return;
    throw new GantryError("PERMISSION_DENIED", `A page of ${quote(origin)} may not call this server.`, {
      hint: "List the origin in --http-origins, or open the console at the server's own address. A proxy must pass the Host header on.",
    });
  }
}
