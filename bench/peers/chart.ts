import { createRequire } from "node:module";
import { formatNumber } from "../figures.js";
import { figureOf, type Results, type SystemResult } from "./results.js";

const PANELS = [
  { title: "Send, 1 KiB", workload: "1k", figure: "send" },
  { title: "Send, 100 B", workload: "100b", figure: "send" },
  { title: "Consume, 1 KiB", workload: "1k", figure: "consume" },
  { title: "Consume, 100 B", workload: "100b", figure: "consume" },
];
/** The chart brings its own background, so that it reads the same on a light page and a dark one. */
const COLORS = { background: "#ffffff", text: "#1f2328", gantry: "#0969da", synced: "#57606a", unsynced: "#b6bec7" };
const [WIDTH, LABELS_WIDTH, PANEL_WIDTH, PANEL_STEP, ROW_HEIGHT, HEADER_HEIGHT] = [900, 250, 245, 325, 22, 58];

/** What is used of ECharts, which is no dependency of this project. */
interface ECharts {
  init(
    element: null,
    theme: null,
    options: object,
  ): { setOption(option: object): void; renderToSVGString(): string; dispose(): void };
}

function colorOf({ id, synced }: SystemResult): string {
  return id.startsWith("gantry") ? COLORS.gantry : synced ? COLORS.synced : COLORS.unsynced;
}

/** An SVG of the medians. `manifest` is the package.json beside which ECharts is installed. */
export function drawChart(results: Results, manifest: string): string {
  // The ceiling is no broker, and at 100 B it would flatten every other bar.
  const systems = results.systems.filter(({ id }) => id !== "ceiling");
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
        subtext: `Median of ${results.rounds}. Longer is better, and each panel has its own scale. Pale bars answer before the disk is synced.`,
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
      data: systems.map(({ title, synced }) => (synced ? title : `${title} (not synced)`)),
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
        const median = figureOf(results, system.id, workload, figure)?.median;
        const formatter = median ? formatNumber(median) : (system.cells[workload]?.problem?.kind ?? "not run");
        const label = { ...text, show: true, position: "right", formatter };
        return { value: median ?? 0, itemStyle: { color: colorOf(system) }, label };
      }),
    })),
  });
  const svg = chart.renderToSVGString();
  chart.dispose();
  return svg;
}
