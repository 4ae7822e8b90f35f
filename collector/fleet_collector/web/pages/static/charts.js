// Draws each element that has a data-chart attribute, which widgets.Chart writes, with uPlot.
const drawCharts = (() => {
  const drawn = new Map(); // from an element to its plot, and the text that it was drawn from
  const colour = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const short = new Intl.NumberFormat("en", {notation: "compact", maximumSignificantDigits: 3});
  const DAY = 86400;

  function tick(spec, value) {
    const plain = number => short.format(number).replace("K", "k");
    if (spec.unit === "percent") return `${plain(100 * value)}%`;
    if (spec.unit === "watts") return value >= 1000 ? `${plain(value / 1000)} kW` : `${plain(value)} W`;
    if (spec.unit === "seconds") return value && value < 1 ? `${plain(1000 * value)}ms` : `${plain(value)}s`;
    const size = Math.abs(value), cents = spec.symbol && size < 10 && size % 1 && +size.toFixed(2) === size;
    return (value < 0 ? "-" : "") + spec.symbol + (cents ? size.toFixed(2) : plain(size));
  }

  function clock(spec) {
    const format = options => {
      const formatter = new Intl.DateTimeFormat("en-GB", {timeZone: spec.zone, ...options});
      return time => formatter.format(1000 * time);
    };
    const day = format({day: "numeric", month: "short"}), hour = format({timeStyle: "short"});
    return {
      day, hour,
      month: format({month: "short", year: "numeric"}),
      both: time => `${day(time)}, ${hour(time)}`,
    };
  }

  function element(tag, className, ...children) {
    const made = Object.assign(document.createElement(tag), {className});
    made.append(...children);
    return made;
  }

  // Bars that reach from one edge to the next, so that a short period has a narrow bar.
  function bars(edges) {
    return (plot, index) => {
      const fill = new Path2D(), at = (value, scale) => Math.round(plot.valToPos(value, scale, true));
      plot.data[index].forEach((top, n) => {
        const left = at(edges[n], "x"), width = at(edges[n + 1], "x") - left;
        const gap = Math.min(Math.round(width * 0.2), 10 * devicePixelRatio);
        const base = at(index > 1 ? plot.data[index - 1][n] : 0, "y");
        fill.rect(left + Math.floor(gap / 2), base, Math.max(1, width - gap), at(top, "y") - base);
      });
      return {fill};
    };
  }

  function draw(box, spec) {
    const times = clock(spec), edges = spec.end === null ? null : [...spec.x, spec.end];
    const x = edges ? spec.x.map((start, n) => (start + edges[n + 1]) / 2) : spec.x;
    let level = x.map(() => 0);
    const data = spec.series.map(({values}) =>
      spec.stacked ? (level = level.map((below, n) => below + (values[n] ?? 0))) : values);
    const tip = element("div", "tip");
    tip.setAttribute("role", "status");

    function explain(plot) {
      const n = plot.cursor.idx;
      if (n === null || plot.cursor.left < 0) return tip.replaceChildren();
      const title = spec.x_title ? `${spec.x_title}: ${short.format(x[n])}`
        : times.both(spec.x[n]) + (edges ? ` to ${times.both(edges[n + 1])}` : "");
      const line = (name, text, ...mark) => element("p", "", ...mark, element("span", "", name), element("b", "", text));
      tip.replaceChildren(
        element("div", "quiet", title),
        ...spec.series.map(each => line(each.name, each.values[n] === null ? "unknown" : each.texts[n], element("i", `swatch ${each.tone}`))),
        ...(spec.totals && spec.series.length > 1 ? [line("Total", spec.totals[n])] : []));
      const left = plot.cursor.left + plot.over.offsetLeft, room = box.clientWidth - tip.offsetWidth;
      tip.style.left = `${Math.max(0, Math.min(room, left + 16 > room ? left - 16 - tip.offsetWidth : left + 16))}px`;
    }

    const font = `11px ${getComputedStyle(box).fontFamily}`;
    const axis = {stroke: colour("quiet"), font, labelFont: font, ticks: {show: false}};
    const timeTicks = (_, ticks, __, ___, step) => ticks.map(time =>
      step >= 28 * DAY ? times.month(time) : step >= DAY || times.hour(time) === "00:00" ? times.day(time) : times.hour(time));
    const plot = new uPlot({
      width: box.clientWidth, height: box.clientHeight, padding: [10, 14, 0, 0],
      legend: {show: false},
      cursor: {y: false, drag: {x: false}, points: {show: !spec.stacked && undefined}},
      tzDate: time => uPlot.tzDate(new Date(1000 * time), spec.zone),
      scales: {
        x: {time: !spec.x_title, ...(edges && {range: [edges[0], edges.at(-1)]})},
        y: {range: (_, low, high) => spec.unit === "percent" && high <= 1 ? [0, 1]
          : uPlot.rangeNum(Math.min(0, low), Math.max(0, high) || 1, 0.1, true)},
      },
      axes: [
        {...axis, size: 30, gap: 9, space: 70, grid: {show: false}, ...(spec.x_title ? {label: spec.x_title, labelSize: 18} : {values: timeTicks})},
        {...axis, space: 28, grid: {stroke: colour("rule"), width: 1},
          values: (_, ticks) => ticks.map(value => tick(spec, value)),
          size: (_, texts) => 14 + 7.5 * Math.max(4, ...(texts ?? []).map(text => text.length))},
      ],
      series: [{}, ...spec.series.map(({tone, style, values}) => spec.stacked
        ? {fill: colour(tone), width: 0, paths: bars(edges), points: {show: false}}
        : {
          stroke: colour(tone), width: style === "dashed" ? 1.25 : 1.75, dash: style === "dashed" ? [5, 4] : [],
          ...(style === "points" && {paths: () => null}),
          // A value between two gaps has no line to show it.
          points: {show: style === "points", size: 6, fill: colour(tone), filter: (_, __, all) => all ? null
            : [...values.keys()].filter(n => values[n] !== null && (values[n - 1] ?? values[n + 1] ?? null) === null)},
        })],
      hooks: {setCursor: [explain]},
    }, [x, ...data], box);
    box.append(tip);

    const point = n => plot.setCursor({left: n === null ? -10 : plot.valToPos(x[n], "x"), top: 10});
    box.onblur = () => point(null);
    box.onkeydown = event => {
      const last = x.length - 1, n = plot.cursor.idx ?? x.length;
      const to = {ArrowLeft: Math.max(0, n - 1), ArrowRight: Math.min(last, n + 1), Home: 0, End: last, Escape: null}[event.key];
      if (to === undefined) return;
      event.preventDefault();
      point(to);
    };
    return plot;
  }

  const sizes = new ResizeObserver(changes => {
    for (const {target} of changes) drawn.get(target)?.plot.setSize({width: target.clientWidth, height: target.clientHeight});
  });

  function drawAll(afresh = false) {
    const cursors = new Map();
    for (const [box, {plot, source}] of drawn) {
      if (!afresh && box.isConnected && box.parentNode.dataset.chart === source) continue;
      cursors.set(box, {left: plot.cursor.left, top: plot.cursor.top});
      plot.destroy();
      box.replaceChildren();
      sizes.unobserve(box);
      drawn.delete(box);
    }
    for (const box of document.querySelectorAll("[data-chart] > .plot")) {
      if (drawn.has(box)) continue;
      const source = box.parentNode.dataset.chart, plot = draw(box, JSON.parse(source));
      drawn.set(box, {plot, source});
      sizes.observe(box);
      if (cursors.has(box)) queueMicrotask(() => plot.setCursor(cursors.get(box)));
    }
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawAll(true));
  return drawAll;
})();
