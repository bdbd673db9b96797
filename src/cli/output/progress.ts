import { formatSize } from "../../common/model/quantities.js";
import { counted, formatCount } from "../../common/util/count-text.js";

const REDRAW_MS = 100;
const BAR_CHARACTERS = 20;
const CLEAR_LINE = "\r\x1b[K";

export interface Progress {
  messages: number;
  bytes: number;
  /** Unknown for a pipe. */
  totalBytes: number | undefined;
}

function formatProgress({ messages, bytes, totalBytes }: Progress, elapsedMs: number): string {
  const rate = `${counted(messages, "message")}, ${formatCount(Math.round((messages * 1000) / elapsedMs))}/s`;
  if (!totalBytes) return `${formatSize(bytes)}, ${rate}`;
  const share = Math.min(1, bytes / totalBytes);
  const bar = "#".repeat(Math.floor(share * BAR_CHARACTERS)).padEnd(BAR_CHARACTERS, "-");
  return `[${bar}] ${Math.floor(share * 100)}% of ${formatSize(totalBytes)}, ${rate}`;
}

/** Keeps a progress bar on stderr, if that is a terminal, until the returned function erases it. */
export function showProgress(current: () => Progress): () => void {
  if (!process.stderr.isTTY || process.env.TERM === "dumb") return () => undefined;
  const startMs = performance.now();
  const draw = (): void => {
    const line = formatProgress(current(), Math.max(1, performance.now() - startMs));
    process.stderr.write(CLEAR_LINE + line.slice(0, (process.stderr.columns || 80) - 1));
  };
  const timer = setInterval(draw, REDRAW_MS);
  draw();
  return () => {
    clearInterval(timer);
    process.stderr.write(CLEAR_LINE);
  };
}
