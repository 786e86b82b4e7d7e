"""A report's figures, as SVG whose text is left to the viewer's fonts."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis, YAxis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

Arrays = Mapping[str, np.ndarray]

WIDTH = 9.0  # inches
MOST_LABELS = 64
DARK, LIGHT = "#1f3b5c", "#9aa5b1"
STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "jssm",
    "text.parse_math": False,
    "axes.linewidth": 0.6,
}


def draw(arrays: Arrays, labels: Sequence[str], guesses: Sequence[Sequence[str]]) -> dict[str, bytes]:
    """`labels` spell the text's tokens, and `guesses` those of the logit lens."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figures = {
            "half-life": _half_lives(arrays),
            "step-size": _step_sizes(arrays, labels),
            "state-norm": _state_norms(arrays, labels),
            "hidden-attention": _attention(arrays, labels),
            "loss": _losses(arrays, labels),
            "logit-lens": _lens(arrays, labels, guesses),
        }
        return {name: _svg(figure) for name, figure in figures.items()}


def _half_lives(arrays: Arrays) -> Figure:
    lives, layers = arrays["half_life"], arrays["layers"]
    per_head = lives.ndim == 2
    lives = lives if per_head else np.sort(lives.max(axis=2), axis=1)
    figure = Figure((WIDTH, _height(layers) + 1.1), layout="constrained")
    grid, spread = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1.4])
    # Between the panels, the bar's label would read as the second one's axis.
    _heat(grid, lives, "viridis", "half-life (tokens)", LogNorm(), location="top", aspect=45, pad=0.04)
    _label_layers(grid, layers)
    grid.xaxis.set_major_locator(MaxNLocator(integer=True))
    grid.set_xlabel("head" if per_head else "channel, sorted by its slowest state element")
    rows = np.arange(len(layers))
    spread.hlines(rows, lives.min(axis=1), lives.max(axis=1), color=LIGHT, linewidth=1.2)
    spread.plot(np.median(lives, axis=1), rows, "o", color=DARK, markersize=3.5)
    spread.set(xscale="log", xlabel="half-life (tokens): median and range")
    _label_decades(spread.xaxis)
    spread.spines[["top", "right"]].set_visible(False)
    return figure


def _step_sizes(arrays: Arrays, labels: Sequence[str]) -> Figure:
    figure, panel = _along_tokens(labels, _height(arrays["layers"]) + 0.7)
    dt = arrays["dt"].mean(axis=2)
    relative = dt / np.median(dt, axis=1, keepdims=True)
    reach = max(float(np.exp(np.quantile(np.abs(np.log(relative)), 0.99))), 1.2)
    _heat(panel, relative, "RdBu_r", "dt / layer's median", LogNorm(1 / reach, reach), aspect=14, pad=0.015)
    _label_layers(panel, arrays["layers"])
    return figure


def _state_norms(arrays: Arrays, labels: Sequence[str]) -> Figure:
    figure, panel = _along_tokens(labels, 3.2)
    layers = arrays["layers"]
    colours = ScalarMappable(Normalize(layers[0] - 0.5, layers[-1] + 0.5), "viridis")
    for layer, norms in zip(layers, np.linalg.norm(arrays["state_norm"], axis=2), strict=True):
        panel.plot(norms, color=colours.to_rgba(layer), linewidth=1)
    panel.set(yscale="log", ylabel="state norm")
    _label_decades(panel.yaxis)
    ticks = MaxNLocator(8, integer=True, min_n_ticks=1)
    figure.colorbar(colours, ax=panel, label="layer", ticks=ticks, pad=0.015, aspect=18)
    return figure


def _along_tokens(labels: Sequence[str], height: float) -> tuple[Figure, Axes]:
    """Start a figure with the text along its foot."""
    figure = Figure((WIDTH, height), layout="constrained")
    panel = figure.subplots()
    panel.set_xlim(-0.5, len(labels) - 0.5)
    panel.spines[["top", "right"]].set_visible(False)
    _label_tokens(panel.xaxis, labels, MOST_LABELS, "position")
    return figure, panel


def _attention(arrays: Arrays, labels: Sequence[str]) -> Figure:
    maps = arrays["attention"]
    figure = Figure((WIDTH, WIDTH / max(len(maps), 2) + 0.5), layout="constrained")
    panels = figure.subplots(1, len(maps), sharey=True, squeeze=False)[0]
    for panel, shares, layer in zip(panels, maps, arrays["attention_layers"], strict=True):
        image = panel.imshow(
            np.where(np.tri(len(shares)), np.maximum(shares, 1e-9), np.nan),
            "Blues",
            LogNorm(1e-3, 1),
            interpolation="none",
        )
        panel.set_title(f"layer {layer}")
        _label_tokens(panel.xaxis, labels[: len(shares)], 24, "source position")
    _label_tokens(panels[0].yaxis, labels[: maps.shape[1]], 24, "reading position")
    _label_decades(figure.colorbar(image, ax=panels, label="share of |M|", shrink=0.7, pad=0.02).ax.yaxis)
    return figure


def _losses(arrays: Arrays, labels: Sequence[str]) -> Figure:
    losses, positions = arrays["loss"], np.arange(1, len(labels))
    figure, panel = _along_tokens(labels, 2.6)
    if len(labels) <= MOST_LABELS:
        panel.bar(positions, losses, color=DARK)
    else:
        span = max(len(losses) // 32, 8)
        means = np.convolve(losses, np.ones(span) / span, "valid")
        panel.plot(positions, losses, ".", color=LIGHT, markersize=2, label="each token")
        panel.plot(positions[span // 2 :][: len(means)], means, color=DARK, label=f"mean of {span}")
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
    panel.set(ylabel="loss (nats)", ylim=(0, None))
    return figure


def _lens(arrays: Arrays, labels: Sequence[str], guesses: Sequence[Sequence[str]]) -> Figure:
    probs, layers = arrays["lens_probs"], arrays["lens_layers"]
    figure = Figure((WIDTH, 0.3 * len(layers) + 0.9), layout="constrained")
    panel = figure.subplots()
    image = panel.imshow(probs, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    figure.colorbar(image, ax=panel, label="probability", pad=0.015, aspect=14)
    for (row, column), prob in np.ndenumerate(probs):
        guess, colour = _shortened(guesses[row][column], 9), "white" if prob > 0.55 else "black"
        panel.text(column, row, guess, color=colour, fontsize=7.5, ha="center", va="center")
    read = [_shortened(label, 9) for label in labels[-probs.shape[1] :]]
    panel.set_xticks(range(len(read)), read, fontsize=7.5)
    panel.set_xlabel("token just read")
    _label_layers(panel, layers)
    return figure


def _height(layers: np.ndarray) -> float:
    return float(np.clip(0.12 * len(layers) + 0.7, 1.5, 3.2))


def _heat(panel: Axes, values: np.ndarray, colours: str, label: str, norm: Normalize, **bar: Any) -> None:
    image = panel.imshow(values, colours, norm, aspect="auto", interpolation="none")
    _label_decades(panel.figure.colorbar(image, ax=panel, label=label, **bar).long_axis, image.norm)


def _label_decades(axis: Axis, norm: Any = None) -> None:
    low, high = (norm.vmin, norm.vmax) if norm else axis.get_view_interval()
    decades = LogLocator(subs=(1,) if high > 60 * low else (1, 2, 5))
    axis.set_major_locator(decades if high > 4 * low else MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _label_layers(panel: Axes, layers: np.ndarray) -> None:
    every = -(-len(layers) // 12)
    panel.set_yticks(range(0, len(layers), every), layers[::every])
    panel.set_ylabel("layer")


def _label_tokens(axis: XAxis | YAxis, labels: Sequence[str], most: int, otherwise: str) -> None:
    if len(labels) > most:
        axis.set_label_text(otherwise)
        return
    short = [_shortened(label, 14) for label in labels]
    axis.set_ticks(range(len(labels)), short, fontsize=7.5, rotation=90 if axis.axis_name == "x" else 0)
    axis.set_tick_params(length=2)


def _shortened(label: str, most: int) -> str:
    return label if len(label) <= most else label[: most - 1] + "…"


def _svg(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
