import type { VNode } from "preact";
import type { Pages } from "../data/use-pages.js";
import { Empty, type Parent } from "./layout.js";

/** The foot of a listing. It is left out if there is one page and nothing to say. */
export function Pager({
  pages: { number, knowsPrevious, previous, next },
  children,
}: Parent & { pages: Pages<unknown> }): VNode | null {
  if (!previous && !next && !children) return null;
  return (
    <footer>
      <span class="grow">{children}</span>
      {(previous ?? next) && (
        <>
          <span>Page {number}</span>
          <button disabled={!previous} onClick={previous}>
            {knowsPrevious ? "Previous" : "First"}
          </button>
          <button disabled={!next} onClick={next}>
            Next
          </button>
        </>
      )}
    </footer>
  );
}

/** What to show for a page without items. `none` is claimed only if the whole listing was seen, just now. */
export function emptyPage({ loaded, previous, next }: Pages<unknown>, none: VNode): VNode {
  if (loaded.error) return <Empty title="Unknown">The list could not be loaded.</Empty>;
  if (next) return <Empty title="Nothing so far">There is more to look through. Go on with Next.</Empty>;
  return previous ? <Empty title="Nothing more">This is the end of the list.</Empty> : none;
}
