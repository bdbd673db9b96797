import { useRef } from "preact/hooks";
import { currentRoute, go, here } from "./route.js";
import { type Loaded, useQuery } from "./use-query.js";

export interface PageRequest {
  readonly pageToken: string;
  readonly pageSize: number;
}

export interface Pages<Response> {
  /** The responses that make up the page on the screen. A server may answer with few items, or none, before the end. */
  readonly loaded: Loaded<readonly Response[]>;
  /** Counts from 1. */
  readonly number: number;
  /** Where a link led straight to this page, the one before is unknown, and `previous` leads to the first. */
  readonly knowsPrevious: boolean;
  readonly previous: (() => void) | undefined;
  readonly next: (() => void) | undefined;
}

const PAGE_ITEMS = 100;
/** A search that takes longer shows what it has, and offers to go on. */
const LOAD_MS_MAX = 8000;

/** Pages through a listing to its end, and keeps the current page fresh. The URL's `page` holds its number and token. */
export function usePages<Response extends { nextPageToken: string }>(
  load: (page: PageRequest) => Promise<Response>,
  sizeOf: (response: Response) => number,
  inputs: readonly unknown[],
): Pages<Response> {
  const key = JSON.stringify(inputs);
  const { page } = currentRoute().query;
  const [, digits = "1", token = ""] = /^(\d{1,9})\.(.+)$/s.exec(page ?? "") ?? [];
  const number = Number(digits);
  const visited = useRef({ key, pages: new Map<number, string | undefined>() });
  if (visited.current.key !== key) visited.current = { key, pages: new Map() };
  const before = visited.current.pages.set(number, page).get(number - 1);
  const turnTo = (other: string | undefined) => (): void => go(here({ page: other, message: undefined }));
  const loaded = useQuery(async () => {
    const responses: Response[] = [];
    const endMs = performance.now() + LOAD_MS_MAX;
    let [pageToken, items] = [token, 0];
    do {
      const response = await load({ pageToken, pageSize: PAGE_ITEMS });
      responses.push(response);
      items += sizeOf(response);
      pageToken = response.nextPageToken;
    } while (pageToken !== "" && items < PAGE_ITEMS / 2 && performance.now() < endMs);
    return responses;
  }, [key, token]);
  const nextToken = loaded.value?.at(-1)!.nextPageToken;
  return {
    loaded,
    number,
    knowsPrevious: number <= 2 || before !== undefined,
    previous: number > 1 ? turnTo(before) : undefined,
    next: nextToken ? turnTo(`${number + 1}.${nextToken}`) : undefined,
  };
}
