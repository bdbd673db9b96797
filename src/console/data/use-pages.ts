import { useState } from "preact/hooks";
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
  readonly previous: (() => void) | undefined;
  readonly next: (() => void) | undefined;
}

const PAGE_ITEMS = 100;
/** A search that takes longer shows what it has, and offers to go on. */
const LOAD_MS_MAX = 8000;

/** Pages through a listing to its end, and keeps the current page fresh. Other `inputs` start it again. */
export function usePages<Response extends { nextPageToken: string }>(
  load: (page: PageRequest) => Promise<Response>,
  sizeOf: (response: Response) => number,
  inputs: readonly unknown[],
): Pages<Response> {
  const key = JSON.stringify(inputs);
  const [place, setPlace] = useState({ key, tokens: [""] });
  const tokens = place.key === key ? place.tokens : [""];
  const loaded = useQuery(async () => {
    const responses: Response[] = [];
    const endMs = performance.now() + LOAD_MS_MAX;
    let [pageToken, items] = [tokens.at(-1)!, 0];
    do {
      const response = await load({ pageToken, pageSize: PAGE_ITEMS });
      responses.push(response);
      items += sizeOf(response);
      pageToken = response.nextPageToken;
    } while (pageToken !== "" && items < PAGE_ITEMS / 2 && performance.now() < endMs);
    return responses;
  }, [key, tokens.at(-1)]);
  const nextToken = loaded.value?.at(-1)!.nextPageToken;
  return {
    loaded,
    number: tokens.length,
    previous: tokens.length > 1 ? () => setPlace({ key, tokens: tokens.slice(0, -1) }) : undefined,
    next: nextToken ? () => setPlace({ key, tokens: [...tokens, nextToken] }) : undefined,
  };
}
