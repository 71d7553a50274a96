"""Draws figures over the steps of a run as SVG line charts."""

import itertools
import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from vlm_data_plugin.report.html import tag

Series = Sequence[tuple[float, float]]  # the step and the value of each point

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 55, 25, 10, 25
_COLOURS = ("#4c78c8", "#e07b39", "#3f9d5b", "#c44e9d", "#8a6fd1", "#2aa6b3", "#b39b1f", "#d04a4a", "#7d8590")


def line_chart(label: str, lines: Mapping[str, Series], last_step: int, height: int = 220) -> Element:
    """Returns a chart with one line for each name, and a legend. Points without a finite value are left out."""
    lines = {name: [point for point in points if math.isfinite(point[1])] for name, points in lines.items()}
    values = [value for points in lines.values() for _, value in points]
    levels = _ticks(min([0, *values]), max([0, *values]) or 1)

    def x_of(step: float) -> float:
        return round(_LEFT + step / last_step * (_WIDTH - _LEFT - _RIGHT), 1)

    def y_of(value: float) -> float:
        return round(_TOP + (levels[-1] - value) / (levels[-1] - levels[0]) * (height - _TOP - _BOTTOM), 1)

    chart = tag("svg", viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=label)
    for level in levels:
        chart.append(tag("line", class_="grid", x1=x_of(0), x2=x_of(last_step), y1=y_of(level), y2=y_of(level)))
        chart.append(tag("text", f"{level:,.6g}", class_="axis", x=_LEFT - 8, y=y_of(level) + 4))
    for step in _ticks(0, last_step):
        if step <= last_step and step == int(step):
            chart.append(tag("text", f"{step:,.0f}" if step else "step 0", x=x_of(step), y=height - 5))
    legend = tag("p", class_="legend")
    for (name, points), colour in zip(lines.items(), itertools.cycle(_COLOURS)):
        # The first point is doubled, so that a line with only one point shows as a dot.
        path = " ".join(f"{x_of(step)},{y_of(value)}" for step, value in [*points[:1], *points])
        chart.append(tag("polyline", tag("title", name), points=path, stroke=colour))
        legend.append(tag("span", name, style=f"--colour: {colour}"))
    return tag("div", legend, chart)


def _ticks(low: float, high: float) -> list[float]:
    """Returns a few round numbers, from at most `low` to at least `high`."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
