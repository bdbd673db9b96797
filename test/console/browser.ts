import { type Browser, chromium } from "playwright-core";
import { findProgram } from "../support/outside-programs.js";

export function launchBrowser(): Promise<Browser> {
  return chromium.launch({
    executablePath: findProgram("chromium"),
    args: [
      "--disable-gpu",
      "--disable-quic",
      "--disable-background-networking",
      "--disable-component-update",
      "--disable-sync",
    ],
  });
}
