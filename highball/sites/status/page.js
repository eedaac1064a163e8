// Everything from the host is written with textContent, so that a site's name can never become markup.
"use strict";

const REFRESH_MILLISECONDS = 1000;
const CHART_SIZE = 1000;
const NONE = "–";

const element = (id) => document.getElementById(id);
const whole = (number) => Math.round(number ?? 0).toLocaleString("en-US");
const percent = (share, digits) => `${(100 * share).toFixed(digits)}%`;
const mbit = (speed) => (speed < 100 ? (speed ?? 0).toFixed(1) : whole(speed));

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (minutes < 90) return `${minutes} min`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function showNotice(text) {
  element("notice").textContent = text;
  element("notice").hidden = !text;
}

function showChart(points) {
  if (!points.length) return;
  const losses = points.map(([, loss]) => loss);
  const [lowest, highest] = [Math.min(...losses), Math.max(...losses)];
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const scaled = (value, from, to) => (CHART_SIZE * (value - from)) / (to - from || 1);
  const corners = points.map(([step, loss]) => `${scaled(step, first, last)},${scaled(loss, highest, lowest)}`);
  element("curve").setAttribute("points", corners.join(" "));
  element("highest").textContent = highest.toFixed(2);
  element("lowest").textContent = lowest.toFixed(2);
  element("first").textContent = `step ${whole(first)}`;
  element("last").textContent = `step ${whole(last)}`;
}

function siteCard(site, allTokens) {
  const card = element("site").content.firstElementChild.cloneNode(true);
  const link = `${mbit(site.up_mbit)} / ${mbit(site.down_mbit)} Mbit/s, ${whole(site.round_trip_ms)} ms`;
  const texts = {
    name: site.name,
    state: site.state,
    speed: `${whole(site.tokens_per_s)} tokens/s`,
    share: allTokens ? percent(site.tokens / allTokens, 0) : NONE,
    link: site.up_mbit ? link : NONE,
    waiting: site.up_mbit ? percent(site.waiting_share, 1) : NONE,
    note: site.note,
  };
  for (const [name, text] of Object.entries(texts)) card.querySelector(`.${name}`).textContent = text;
  card.dataset.state = site.state;
  return card;
}

function show(status) {
  const left = status.seconds_left === null ? NONE : duration(status.seconds_left);
  showNotice(status.finished ? "" : status.error || status.pause);
  element("step").textContent = `${whole(status.step)} of ${whole(status.total_steps)}`;
  element("loss").textContent = status.loss === null ? NONE : status.loss.toFixed(4);
  element("tokens").textContent = whole(status.tokens);
  element("left").textContent = status.finished ? "finished" : left;
  element("progress").value = status.step / (status.total_steps || 1);
  element("sync").textContent = status.sync && `Syncing with ${status.sync}.`;
  element("nobody").hidden = status.sites.length > 0;
  element("sites").replaceChildren(...status.sites.map((site) => siteCard(site, status.tokens)));
  showChart(status.losses);
}

async function refresh() {
  try {
    show(await (await fetch("status.json")).json());
  } catch {
    showNotice("This page has lost its connection to highball status. The figures are the last that it had.");
  }
  setTimeout(refresh, REFRESH_MILLISECONDS);
}

refresh();
