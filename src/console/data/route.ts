/** The URL fragment holds everything that chooses what a page shows, so a link to the page can be shared. */
import { useEffect, useState } from "preact/hooks";

export type UrlQuery = Readonly<Record<string, string | undefined>>;

export interface Route {
  readonly path: readonly string[];
  readonly query: UrlQuery;
}

export function link(path: readonly string[], query: UrlQuery = {}): string {
  const search = new URLSearchParams(Object.entries(query).filter((pair): pair is [string, string] => !!pair[1]));
  return `#/${path.map(encodeURIComponent).join("/")}${search.size > 0 ? `?${search}` : ""}`;
}

export function groupLink(topic: string, group: string, tab?: string): string {
  return link(["groups", topic, group], { tab });
}

/** `which` is an id, or QUEUE/OFFSET. */
export function messageLink(topic: string, which: string): string {
  return link(["topics", topic], { q: which });
}

export function currentRoute(): Route {
  const [, path = "", search = ""] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash)!;
  // No name has a character that needs escaping.
  return { path: path.split("/").filter(Boolean), query: Object.fromEntries(new URLSearchParams(search)) };
}

/** A link to this page, with some of its query changed. Any change but of the selected message leads to a list's first page. */
export function here(changes: UrlQuery): string {
  const { path, query } = currentRoute();
  const page = Object.keys(changes).every((name) => name === "message") ? query.page : undefined;
  return link(path, { ...query, page, ...changes });
}

export function go(href: string): void {
  location.hash = href;
}

export function useRoute(): Route {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    const changed = (): void => setRoute(currentRoute());
    addEventListener("hashchange", changed);
    changed();
    return () => removeEventListener("hashchange", changed);
  }, []);
  return route;
}
