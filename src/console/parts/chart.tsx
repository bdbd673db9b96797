import type { VNode } from "preact";
import { useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { compact, count, timestamp } from "../data/format.js";
import type { Sample } from "../data/diagnosis.js";

interface Line {
  readonly label: string;
  readonly of: "sent" | "finished" | "backlog";
}

const HEIGHT = 170;
const SECONDS_SHOWN_MIN = 30;

function cssColour(name: string): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** uPlot would spread a single sample over days. */
function timeRange(seconds: ArrayLike<number>): [number, number] {
  const last = seconds[seconds.length - 1] ?? Date.now() / 1000;
  return [Math.min(seconds[0] ?? last, last - SECONDS_SHOWN_MIN), last];
}

function optionsFor(lines: readonly Line[], width: number): uPlot.Options {
  const clock = (seconds: number): string => timestamp(seconds * 1000).slice(11, 19);
  const axis: uPlot.Axis = {
    stroke: () => cssColour("muted"),
    font: "11px system-ui, sans-serif",
    ticks: { show: false },
  };
  return {
    width,
    height: HEIGHT,
    padding: [10, 26, 0, 0],
    cursor: { y: false, drag: { x: false, y: false } },
    scales: {
      x: { range: ({ data }) => timeRange(data[0] ?? []) },
      y: { range: (_, __, max) => [0, Math.max(4, max * 1.15)] },
    },
    axes: [
      { ...axis, size: 26, space: 90, grid: { show: false }, values: (_, ticks) => ticks.map(clock) },
      {
        ...axis,
        size: 46,
        grid: { stroke: () => cssColour("line"), width: 1 },
        values: (_, ticks) => ticks.map(compact),
      },
    ],
    series: [
      { label: "At", value: (_, seconds: number | null) => (seconds === null ? "" : clock(seconds)) },
      ...lines.map(({ label, of }): uPlot.Series => ({
        label,
        width: 2,
        stroke: () => cssColour(of),
        fill: () => `${cssColour(of)}18`,
        points: { show: false },
        value: (_, value: number | null) => (value === null ? "" : count(Math.round(value))),
      })),
    ],
  };
}

export function Chart({ history, lines }: { history: readonly Sample[]; lines: readonly Line[] }): VNode {
  const holder = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | null>(null);
  useEffect(() => {
    const element = holder.current!;
    const made = (plot.current = new uPlot(optionsFor(lines, element.clientWidth), undefined, element));
    const sizes = new ResizeObserver(() => made.setSize({ width: element.clientWidth, height: HEIGHT }));
    sizes.observe(element);
    return () => {
      sizes.disconnect();
      made.destroy();
    };
  }, []);
  useEffect(() => {
    plot.current!.setData([
      history.map(({ timeMs }) => timeMs / 1000),
      ...lines.map(({ of }) => history.map((sample) => sample[of])),
    ]);
  });
  return (
    <div
      class="chart"
      ref={holder}
      role="img"
      aria-label={`${lines.map(({ label }) => label).join(" and ")} since this page was opened`}
    />
  );
}
