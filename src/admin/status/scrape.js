// One reading of /metrics, which has rates if there were earlier ones.

// How long an event still counts as recent.
export const RECENT_SECONDS = 30;

export class Scrape {
  constructor(text, earlier) {
    this.time = performance.now();
    const samples = [...text.matchAll(/^slotmux_(\w+)(\{.*\})? (\S+)$/gm)];
    this.series = Map.groupBy(samples, ([, name]) => name);
    const isRecent = ({ time }) => this.time - time < RECENT_SECONDS * 1000;
    this.earlier = earlier;
    this.recent = earlier ? [...earlier.recent, earlier].filter(isRecent) : [];
    // Otherwise every reading would stay in memory.
    if (earlier) Object.assign(earlier, { earlier: undefined, recent: [] });
  }

  samples(name) {
    return (this.series.get(name) ?? []).map(([, , labels = "", value]) => {
      const pairs = [...labels.matchAll(/(\w+)="([^"]*)"/g)].map((pair) => pair.slice(1));
      return { labels: Object.fromEntries(pairs), value: Number(value) };
    });
  }

  sum(name, wanted = {}) {
    const matches = ({ labels }) => Object.keys(wanted).every((key) => labels[key] === wanted[key]);
    return this.samples(name).filter(matches).reduce((sum, { value }) => sum + value, 0);
  }

  recently(name, wanted) {
    return this.sum(name, wanted) - (this.recent[0] ?? this).sum(name, wanted);
  }

  rate(name, wanted) {
    if (!this.earlier) return NaN;
    const increase = this.sum(name, wanted) - this.earlier.sum(name, wanted);
    return increase < 0 ? NaN : (increase * 1000) / (this.time - this.earlier.time);
  }

  latency(prefix, wanted) {
    const rate = (part) => this.rate(`${prefix}request_duration_seconds_${part}`, wanted);
    return rate("sum") / rate("count");
  }
}
