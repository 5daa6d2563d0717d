// The pinned tokens' ranks through the layers, at one position.

import { h, svg } from "./dom.js";
import { renderText } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [260, 104, 30, 8, 6, 16];

export const findTokenRow = (rows, tokenId) => rows.find((row) => row.token_id === tokenId);

export function renderRankChart(readout, paneName, position) {
  const { model, lens, pins, tokens } = readout;
  const [first, last] = [lens.layers[0], lens.layers.at(-1)];
  const x = (layer) => LEFT + ((WIDTH - LEFT - RIGHT) * (layer - first)) / (last - first || 1);
  const y = (rank) => TOP + ((HEIGHT - TOP - BOTTOM) * Math.log(rank)) / Math.log(model.vocab_size);
  const ticks = [[1, "1"], [10, "10"], [100, "100"], [1e3, "1k"], [1e4, "10k"]];
  const labelInterval = Math.ceil(lens.layers.length / 6);

  const renderSeries = (pin, index) => {
    const points = lens.layers.map((layer) =>
      [x(layer), y(findTokenRow(readout[paneName].at(layer, position), pin.token_id).rank)]);
    return svg("g", { class: `series-${index}` },
      svg("polyline", { points: points.join(" ") }),
      points.map(([cx, cy]) => svg("circle", { cx, cy, r: 1.5 })));
  };
  return [
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Rank by layer" },
      ticks.filter(([rank]) => rank <= model.vocab_size).map(([rank, label]) => [
        svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(rank), y2: y(rank) }),
        svg("text", { x: LEFT - 5, y: y(rank) + 3, "text-anchor": "end" }, label),
      ]),
      lens.layers.filter((_, i) => i % labelInterval === 0).map((layer) =>
        svg("text", { x: x(layer), y: HEIGHT - 3, "text-anchor": "middle" }, layer)),
      pins.map(renderSeries)),
    h("figcaption", { class: "muted" }, "Rank by layer at ", renderText(tokens[position])),
  ];
}
