import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { Principal } from "../../gen/gantry/v1/access_pb.js";
import { loadCaller } from "./data/rights.js";
import { link, type Route, useRoute } from "./data/route.js";
import { session } from "./data/session.js";
import { type Health, loadHealth, toneOf } from "./data/diagnosis.js";
import { type Loaded, useQuery } from "./data/use-query.js";
import { BrokersPage } from "./pages/brokers.js";
import { GroupPage } from "./pages/group.js";
import { GroupsPage } from "./pages/groups.js";
import { PrincipalPage } from "./pages/principal.js";
import { PrincipalsPage } from "./pages/principals.js";
import { TopicsPage } from "./pages/topics.js";
import { CopyLink } from "./parts/copy-button.js";
import { OverviewPage } from "./pages/overview.js";
import { TimersPage } from "./pages/timers.js";
import { TopicPage } from "./pages/topic.js";
import { TransactionsPage } from "./pages/transactions.js";
import { Dialogs } from "./parts/action.js";
import { Findings } from "./parts/findings.js";
import { Card, Empty, PageFrame, When } from "./parts/layout.js";

const SECTIONS: readonly { path: string; label: string; icon: string }[] = [
  { path: "", label: "Overview", icon: "M3 12h4l3-8 4 16 3-8h4" },
  { path: "topics", label: "Topics", icon: "M12 3l9 5-9 5-9-5zM3 12.5l9 5 9-5M3 16.5l9 5 9-5" },
  { path: "groups", label: "Groups", icon: "M3 12h6c4 0 3-7 7-7h5M9 12h12M9 12c4 0 3 7 7 7h5" },
  { path: "transactions", label: "Transactions", icon: "M4 8h16l-4-4M20 16H4l4 4" },
  { path: "timers", label: "Timers", icon: "M12 3a9 9 0 100 18 9 9 0 000-18zM12 7v5l3 2" },
  { path: "brokers", label: "Brokers", icon: "M4 4h16v6H4zM4 14h16v6H4zM8 7h.01M8 17h.01" },
  { path: "access", label: "Access", icon: "M5 11h14v10H5zM8 11V7a4 4 0 018 0v4" },
];

const THEME_KEY = "gantry.theme";

/** The system's theme, until the user chooses one. */
export function applyTheme(): void {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  document.documentElement.dataset.theme = localStorage.getItem(THEME_KEY) ?? system;
}

function pageOf({ path: [section, first, second], query }: Route, loaded: Loaded<Health>, caller: Principal): VNode {
  if (section === undefined)
    return (
      <When loaded={loaded}>{(health) => <OverviewPage health={health} stale={!!loaded.error} query={query} />}</When>
    );
  if (section === "topics" && first) return <TopicPage key={first} topic={first} query={query} />;
  if (section === "topics") return <TopicsPage query={query} />;
  if (section === "groups" && first && second)
    return <GroupPage key={`${first}/${second}`} topic={first} name={second} query={query} />;
  if (section === "groups") return <GroupsPage query={query} />;
  if (section === "transactions") return <TransactionsPage query={query} />;
  if (section === "timers") return <TimersPage query={query} />;
  if (section === "brokers") return <BrokersPage />;
  if (section === "access" && first) return <PrincipalPage key={first} name={first} isCaller={first === caller.name} />;
  if (section === "access") return <PrincipalsPage caller={caller} query={query} />;
  return (
    <PageFrame title="Not found">
      <Card>
        <Empty title="There is no such page">
          Check the link, or start from the <a href={link([])}>overview</a>.
        </Empty>
      </Card>
    </PageFrame>
  );
}

export function Shell(): VNode {
  const route = useRoute();
  const main = useRef<HTMLElement>(null);
  const last = useRef<Health | undefined>(undefined);
  const loaded = useQuery(async () => (last.current = await loadHealth(last.current)), []);
  const caller = useQuery(loadCaller, []);
  const outdated = loaded.value?.diagnosis.findings.find(({ kind }) => kind === "name-server-down");
  const [, setTheme] = useState("");
  const isDark = document.documentElement.dataset.theme === "dark";
  const switchTheme = (): void => {
    const theme = isDark ? "light" : "dark";
    localStorage.setItem(THEME_KEY, theme);
    applyTheme();
    setTheme(theme);
  };
  // Move the focus as a page load would, because the link that had it may no longer exist.
  useEffect(() => {
    if (!last.current) return;
    main.current!.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [route.path.join("/")]);
  return (
    <div class="shell">
      <button class="skip" onClick={() => main.current!.focus()}>
        Skip to content
      </button>
      <div class="sidebar">
        <a class="brand" href={link([])}>
          <img src="icon.svg" alt="" width={26} height={26} />
          Gantry
        </a>
        <nav aria-label="Sections">
          {SECTIONS.map(({ path, label, icon }) => (
            <a key={path} href={link([path])} aria-current={path === (route.path[0] ?? "") ? "page" : undefined}>
              <svg viewBox="0 0 24 24" aria-hidden="true">
                <path d={icon} />
              </svg>
              {label}
            </a>
          ))}
        </nav>
        <footer>
          <span class="muted">
            <span class={`dot ${loaded.error || !loaded.value ? "plain" : toneOf(loaded.value.diagnosis.severity)}`} />{" "}
            {location.host}
          </span>
          {caller.value && (session.token || caller.value.name !== "anonymous") && (
            <span class="muted">
              Signed in as <a href={link(["access"])}>{caller.value.name}</a>
            </span>
          )}
          <CopyLink />
          <button onClick={switchTheme}>{isDark ? "Light mode" : "Dark mode"}</button>
          {session.token && <button onClick={() => session.use("")}>Sign out</button>}
        </footer>
      </div>
      <main ref={main} tabIndex={-1}>
        {outdated && !["", "brokers"].includes(route.path[0] ?? "") && (
          <Card>
            <Findings of={[outdated]} />
          </Card>
        )}
        {/* Once the caller is known, it is for each page to report a server that does not answer. */}
        <When loaded={caller.value ? { value: caller.value } : caller}>
          {(principal) => pageOf(route, loaded, principal)}
        </When>
      </main>
      <Dialogs page={route.path.join("/")} />
      <div id="notice" role="status" />
    </div>
  );
}
