// The time axis that a job's lanes, checkpoints and charts share. The lanes bring its frame, and the charts follow it.

const SHORTEST_S = 0.01;
const LEAST_DRAG_PX = 5;

class TimeAxis extends EventTarget {
  frame = null;
  zoom = null;

  zoomTo(span) {
    if (!this.frame) return;
    const [origin, until] = this.frame.whole;
    const length = span && Math.max(span[1] - span[0], SHORTEST_S);
    if (span && length < until - origin) {
      const start = Math.max(origin, Math.min(span[0], until - length));
      this.zoom = [start, start + length];
    } else {
      this.zoom = null;
    }
    this.dispatchEvent(new Event("zoom"));
  }

  // The time at a share of a track's width. The span ends a little before the track does.
  timeAt(share) {
    const { span, scale } = this.frame;
    return span[0] + ((span[1] - span[0]) * share * 100) / scale;
  }
}

export const timeAxis = new TimeAxis();

function enableDragging(root) {
  const selection = root.querySelector(".selection");
  root.addEventListener("pointerdown", (down) => {
    const track = down.target.closest(".track, .u-over")?.getBoundingClientRect();
    if (!track || down.button || down.target.closest("a")) return;
    const ends = (event) => [down.clientX, Math.max(track.left, Math.min(event.clientX, track.right))].sort((a, b) => a - b);
    const drag = new AbortController();
    const on = (type, listener) => addEventListener(type, listener, { signal: drag.signal });
    drag.signal.onabort = () => (selection.hidden = true);
    on("selectstart", (event) => event.preventDefault());
    on("pointercancel", () => drag.abort());
    on("pointermove", (event) => {
      const [left, right] = ends(event);
      selection.hidden = right - left < LEAST_DRAG_PX;
      selection.style.left = `${left - root.getBoundingClientRect().left}px`;
      selection.style.width = `${right - left}px`;
    });
    on("pointerup", (event) => {
      if (!selection.hidden) timeAxis.zoomTo(ends(event).map((x) => timeAxis.timeAt((x - track.left) / track.width)));
      drag.abort();
    });
  });
  root.addEventListener("dblclick", ({ target }) => target.closest(".track, .u-over") && timeAxis.zoomTo(null));
}

export function enableZoom(root) {
  const lanes = root.querySelector("#lanes");
  function readFrame() {
    timeAxis.frame = JSON.parse(lanes.querySelector("[data-frame]")?.dataset.frame ?? "null");
    timeAxis.dispatchEvent(new Event("frame"));
  }
  readFrame();
  lanes.addEventListener("news", readFrame);
  enableDragging(root);
  timeAxis.addEventListener("zoom", () => root.querySelector("[data-move='']").setAttribute("aria-disabled", !timeAxis.zoom));

  document.addEventListener("click", ({ target }) => {
    const { move, zoom } = target.closest("[data-move], [data-zoom]")?.dataset ?? {};
    if (zoom) {
      const [start, end] = zoom.split(" ").map(Number);
      timeAxis.zoomTo([start - (end - start) / 2, end + (end - start) / 2]);
      root.scrollIntoView();
    } else if (move !== undefined && timeAxis.frame) {
      const [start, end] = timeAxis.zoom ?? timeAxis.frame.whole;
      timeAxis.zoomTo(move ? move.split(" ").map((share) => start + share * (end - start)) : null);
    }
  });
}
