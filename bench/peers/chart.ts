import { createRequire } from "node:module";
import { formatNumber } from "../figures.js";
import { figureOf, type Results } from "./results.js";

const PANELS = [
  { title: "Send, 1 KiB", workload: "1k", figure: "send" },
  { title: "Send, JSON over 100 topics", workload: "realistic", figure: "send" },
  { title: "Consume, 1 KiB; the peers commit a position", workload: "1k", figure: "consume" },
  { title: "Consume, 1 KiB; each is acknowledged", workload: "each-1k", figure: "consume" },
];
/** The chart brings its own background, so that it reads the same on a light page and a dark one. */
const COLORS = { background: "#ffffff", text: "#1f2328", gantry: "#0969da", peer: "#57606a" };
const [WIDTH, LABELS_WIDTH, PANEL_WIDTH, PANEL_STEP, ROW_HEIGHT, HEADER_HEIGHT] = [840, 90, 290, 375, 22, 58];

/** What is used of ECharts, which is no dependency of this project. */
interface ECharts {
  init(
    element: null,
    theme: null,
    options: object,
  ): { setOption(option: object): void; renderToSVGString(): string; dispose(): void };
}

/** An SVG of the medians. `manifest` is the package.json beside which ECharts is installed. */
export function drawChart(results: Results, manifest: string): string {
  const { systems } = results;
  const panelHeight = systems.length * ROW_HEIGHT;
  const text = { color: COLORS.text, fontSize: 12, fontFamily: "sans-serif" };
  const places = PANELS.map((_, index) => ({
    left: LABELS_WIDTH + (index % 2) * PANEL_STEP,
    top: HEADER_HEIGHT + 28 + Math.floor(index / 2) * (panelHeight + 44),
  }));
  const echarts = createRequire(manifest)("echarts") as ECharts;
  const size = { width: WIDTH, height: HEADER_HEIGHT + 2 * (panelHeight + 44) };
  const chart = echarts.init(null, null, { renderer: "svg", ssr: true, ...size });
  chart.setOption({
    animation: false,
    backgroundColor: COLORS.background,
    title: [
      {
        text: "Messages a second",
        subtext: `Median of ${results.rounds}. Longer is better, and each panel has its own scale. Every broker syncs before it answers.`,
        left: 12,
        top: 8,
        itemGap: 6,
        textStyle: { ...text, fontSize: 16 },
        subtextStyle: text,
      },
      ...places.map(({ left, top }, index) => ({
        text: PANELS[index]?.title,
        left: left - 5,
        top: top - 24,
        textStyle: { ...text, fontSize: 13 },
      })),
    ],
    grid: places.map((place) => ({ ...place, width: PANEL_WIDTH, height: panelHeight, outerBoundsMode: "none" })),
    xAxis: places.map((_, gridIndex) => ({ gridIndex, type: "value", max: "dataMax", show: false })),
    yAxis: places.map((_, gridIndex) => ({
      gridIndex,
      type: "category",
      inverse: true,
      data: systems.map(({ title }) => title),
      axisLabel: { ...text, interval: 0, show: gridIndex % 2 === 0 },
      axisTick: { show: false },
    })),
    series: PANELS.map(({ workload, figure }, index) => ({
      type: "bar",
      xAxisIndex: index,
      yAxisIndex: index,
      barWidth: ROW_HEIGHT - 7,
      silent: true,
      data: systems.map((system) => {
        const median = figureOf(system, workload, figure)?.median;
        const formatter = median ? formatNumber(median) : (system.cells[workload]?.problem?.kind ?? "not run");
        const label = { ...text, show: true, position: "right", formatter };
        return {
          value: median ?? 0,
          itemStyle: { color: system.id === "gantry" ? COLORS.gantry : COLORS.peer },
          label,
        };
      }),
    })),
  });
  const svg = chart.renderToSVGString();
  chart.dispose();
  return svg;
}
