"""Where a curve's points and ticks go, in percent of the plot from its top left corner."""

import math
from dataclasses import dataclass

from draftsmith.report.history import History, Point

MAX_INTERVALS = 5
EARLY_SHARE = 0.1  # of the steps, whose values may run off the top of the plot
HEADROOM = 1.5


@dataclass(frozen=True)
class Chart:
    line: list[Point]
    dots: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(history: History, name: str) -> Chart | None:
    """Training as a line and validation as dots."""
    line, dots = history.training[name].points, history.validation[name].points
    if not line:
        return None
    values = [value for _, value in line + dots]
    later = [value for step, value in line + dots if step >= EARLY_SHARE * line[-1][0]]
    y_ticks = _ticks(min(values), min(max(values), max(later) + (HEADROOM - 1) * abs(max(later))), 0.01)
    x_ticks = [tick for tick in _ticks(0, history.steps, 1) if tick <= history.steps]

    def place(step: float, value: float) -> Point:
        height = (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(100 * step / history.steps, 2), round(100 * (1 - height), 2)

    return Chart(
        [place(*point) for point in line],
        [place(step, value) for step, value in dots if value <= y_ticks[-1]],
        [(place(tick, 0)[0], _short(tick)) for tick in x_ticks],
        [(place(0, tick)[1], _short(tick)) for tick in y_ticks],
    )


def _ticks(low: float, high: float, min_gap: float) -> list[float]:
    """Round values, at least two, that enclose `low` and `high`."""
    rough = max((high - low) / MAX_INTERVALS, min_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
