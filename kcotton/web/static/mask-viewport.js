// Converts pointer input into zoom, pan and strokes. Points are `[x, y]` pairs.

const MAX_ZOOM = 20;
const clamp = (value, min, max) => Math.min(max, Math.max(min, value));

export class Viewport {
  #viewer;
  #stage;
  #handlers;
  #size = [1, 1];
  #zoom = 1;
  #offset = [0, 0];
  #pointers = new Map();
  #isDrawing = false;

  /**
   * `handlers.startStroke(point)` returns false to pan instead. `extendStroke(point)`,
   * `endStroke()` and `cancelStroke()` follow it, with points in mask pixels. `hover(point)` takes
   * viewer pixels or null, and `changeView()` follows a zoom or a pan.
   */
  constructor(viewer, stage, handlers) {
    this.#viewer = viewer;
    this.#stage = stage;
    this.#handlers = handlers;
    viewer.onpointerdown = (event) => this.#addPointer(event);
    viewer.onpointermove = (event) => this.#movePointer(event);
    viewer.onpointerup = viewer.onpointercancel = (event) => this.#removePointer(event);
    viewer.onpointerleave = () => handlers.hover(null);
    viewer.oncontextmenu = (event) => event.preventDefault();
    viewer.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(2 ** clamp(-event.deltaY / 200, -0.5, 0.5), this.#getPoint(event));
    };
    new ResizeObserver(() => this.#updateLayout()).observe(viewer);
  }

  /** The CSS pixels for each mask pixel. */
  get scale() {
    const { clientWidth, clientHeight } = this.#viewer;
    return this.#zoom * Math.min(clientWidth / this.#size[0], clientHeight / this.#size[1]);
  }

  reset(width, height) {
    this.#size = [width, height];
    this.#zoom = 1;
    this.#isDrawing = false;
    this.#updateLayout();
  }

  zoomBy(factor, center = [this.#viewer.clientWidth / 2, this.#viewer.clientHeight / 2]) {
    const anchor = this.#toMaskPoint(center);
    this.#zoom = clamp(this.#zoom * factor, 1, MAX_ZOOM);
    this.#offset = center.map((value, axis) => value - anchor[axis] * this.scale);
    this.#updateLayout();
  }

  #updateLayout() {
    const viewerSize = [this.#viewer.clientWidth, this.#viewer.clientHeight];
    const [width, height] = this.#size.map((length) => length * this.scale);
    this.#offset = [width, height].map((length, axis) => {
      const margin = viewerSize[axis] - length;
      return margin >= 0 ? margin / 2 : clamp(this.#offset[axis], margin, 0);
    });
    const [left, top] = this.#offset;
    for (const [name, value] of Object.entries({ left, top, width, height })) {
      this.#stage.style[name] = `${value}px`;
    }
    this.#handlers.changeView();
  }

  #getPoint(event) {
    const { left, top } = this.#viewer.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  #toMaskPoint(point) {
    return point.map((value, axis) => (value - this.#offset[axis]) / this.scale);
  }

  #addPointer(event) {
    const point = this.#getPoint(event);
    this.#viewer.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, point);
    // The first finger of a pinch has already started a stroke.
    if (this.#isDrawing) this.#handlers.cancelStroke();
    this.#isDrawing =
      this.#pointers.size === 1 &&
      event.button === 0 &&
      this.#handlers.startStroke(this.#toMaskPoint(point));
  }

  #movePointer(event) {
    const point = this.#getPoint(event);
    this.#handlers.hover(this.#pointers.size > 1 ? null : point);
    if (!this.#pointers.has(event.pointerId)) return;
    const before = this.#measurePointers();
    this.#pointers.set(event.pointerId, point);
    if (this.#isDrawing) {
      this.#handlers.extendStroke(this.#toMaskPoint(point));
      return;
    }
    const after = this.#measurePointers();
    this.#offset = this.#offset.map(
      (value, axis) => value + after.center[axis] - before.center[axis],
    );
    this.zoomBy(after.distance / before.distance, after.center);
  }

  #measurePointers() {
    const [first, second = first] = this.#pointers.values();
    return {
      center: first.map((value, axis) => (value + second[axis]) / 2),
      distance: Math.max(1, Math.hypot(first[0] - second[0], first[1] - second[1])),
    };
  }

  #removePointer(event) {
    this.#pointers.delete(event.pointerId);
    if (this.#isDrawing) this.#handlers.endStroke();
    this.#isDrawing = false;
  }
}
