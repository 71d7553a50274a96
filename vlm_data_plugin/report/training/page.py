"""Puts the report about a run together, as one HTML page."""

import base64
import math
from xml.etree.ElementTree import Element

import numpy as np

from vlm_data_plugin.log import counted
from vlm_data_plugin.report.html import document, section, share_bar, table, tag
from vlm_data_plugin.report.training.charts import Series, line_chart
from vlm_data_plugin.report.training.history import History
from vlm_data_plugin.report.training.outliers import find_spikes, typical_losses, worst_rows
from vlm_data_plugin.report.training.records import RecordReader
from vlm_data_plugin.report.words import format_reasons
from vlm_data_plugin.rows.component import short_names

_MOST_POINTS = 300
_ROWS_PER_SHARE = 50  # the fewest rows from which one point of the mix is computed
_FIGURES = {
    "Waiting for data": {"data_wait_s": "seconds since the previous log entry, on the slowest rank"},
    "Memory": {"data_memory_gib": "GiB in use"},
    "Fitted and skipped rows": {"data_fitted": "fitted so far", "data_skipped": "skipped so far"},
}


def render_page(history: History) -> str:
    """Returns the HTML of the report. A section with nothing to show is left out."""
    return _Page(history).render()


def _figure(loss: float) -> str:
    return f"{loss:.2f}" if loss >= 1 else f"{loss:.3g}"


class _Page:
    def __init__(self, history: History) -> None:
        self._history = history
        self._names = list(short_names(history.datasets).values())
        self._last_step = int(history.rows["step"][-1])
        self._typical = typical_losses(history)
        self._reader = RecordReader()

    def render(self) -> str:
        history = self._history
        facts = [
            counted(len(history.rows), "row"),
            f"of {counted(len(history.datasets), 'dataset')}",
            f"have trained in {counted(len(np.unique(history.rows['step'])), 'step')}.",
        ]
        body = tag(
            "body",
            tag("p", tag("strong", " ".join(facts)), class_="verdict"),
            tag("p", history.folder.absolute().parent, class_="note"),
            self._losses(),
        )
        if history.has_row_losses:
            how = "Each row is compared with its dataset's typical loss at the last time that the row trained."
            rows = map(self._row, worst_rows(history, self._typical))
            body.append(section("The rows with the highest loss", tag("p", how, class_="note"), *rows))
        for spike in find_spikes(history, self._typical):
            sentence = f"The loss was {spike.loss:.3g}, where the steps before had about {spike.typical:.3g}."
            rest = f" `vlm-stream preview --step {spike.step}` lists all the rows of this step."
            rows = map(self._row, spike.rows)
            body.append(section(f"The spike at step {spike.step:,}", tag("p", sentence + rest, class_="note"), *rows))
        body.append(self._mix())
        for title, labels in _FIGURES.items():
            lines = {label: self._logged(key) for key, label in labels.items() if history.logged[key]}
            if lines:
                body.append(section(title, line_chart(title, lines, self._last_step, height=140)))
        return document("vlm-stream report", body)

    def _losses(self) -> Element:
        history = self._history
        if not history.has_row_losses:
            note = tag("p", "The loss of single rows is not known in this run.", class_="note")
            return section("Loss", note, line_chart("Loss", {"all datasets": self._logged("loss")}, self._last_step))
        width = math.ceil(self._last_step / _MOST_POINTS)
        groups = (history.rows["step"] - 1) // width
        lines = {
            name: self._series(history.mean_losses(groups, history.dataset == number).tolist(), width)
            for number, name in enumerate(self._names)
        }
        return section("Loss by dataset", line_chart("Loss by dataset", lines, self._last_step))

    def _mix(self) -> Element:
        history, rows, lines = self._history, [], {}
        width = math.ceil(self._last_step * max(1 / _MOST_POINTS, _ROWS_PER_SHARE / len(history.rows)))
        groups = (history.rows["step"] - 1) // width
        for number, (name, short) in enumerate(zip(history.datasets, self._names, strict=True)):
            is_own, counts = history.dataset == number, history.summary.get("datasets", {}).get(name, {})
            with np.errstate(invalid="ignore"):
                lines[short] = self._series((100 * np.bincount(groups, is_own) / np.bincount(groups)).tolist(), width)
            columns = history.rows["tokens"], history.rows["labels"]
            shares = [is_own.mean(), *(each[is_own].sum() / max(each.sum(), 1) for each in columns)]
            passes = f"{is_own.sum() / counts['size']:.2f}" if counts.get("size") else ""
            lost = [format_reasons(counts["reasons"][action]) if counts else "" for action in ("fitted", "skipped")]
            rows.append([tag("span", short, title=name), f"{is_own.sum():,}", passes, *map(share_bar, shares), *lost])
        headings = [
            "Dataset",
            "Rows",
            "Passes",
            "Share of rows",
            "Of tokens",
            "Of the loss's tokens",
            "Fitted",
            "Skipped",
        ]
        note = "Passes, fitted rows and skipped rows appear when the run saves a checkpoint or ends."
        content = [table(headings, rows), *[tag("p", note, class_="note")] * (not history.summary)]
        if len(lines) > 1:
            content.append(line_chart("Percent of the rows, by dataset", lines, self._last_step, height=160))
        return section("The mix as it was trained", *content)

    def _series(self, values: list[float], width: int) -> Series:
        """Returns the points for groups of `width` steps. Each point is at the last step of its group."""
        return [(min((number + 1) * width, self._last_step), value) for number, value in enumerate(values)]

    def _logged(self, key: str) -> Series:
        """Returns the points of a logged figure. Of neighboring entries in a long run, the highest is kept."""
        points = sorted(self._history.logged[key].items())
        width = math.ceil(len(points) / _MOST_POINTS) or 1
        return [
            max(points[start : start + width], key=lambda point: point[1]) for start in range(0, len(points), width)
        ]

    def _row(self, index: int) -> Element:
        history, row = self._history, self._history.rows[index]
        file = history.files[row["file"]]
        shown = self._reader.show(file, int(row["row"]), int(row["media"]))
        facts = f"Step {row['step']:,}, rank {row['rank']}, {counted(int(row['labels']), 'token')} in the loss."
        if history.is_broken[index]:
            facts = f"The loss was NaN or infinite. {facts}"
        elif not np.isnan(history.loss[index]):
            facts = f"Loss {_figure(history.loss[index])}, where {_figure(self._typical[index])} was typical. {facts}"
        texts = [tag("blockquote", f"{name}: {text}") for name, text in shown.texts]
        problem = [tag("p", shown.problem, class_="note")] * bool(shown.problem)
        images = [
            tag("img", src=f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", alt="An image of this row")
            for jpeg in shown.jpegs
        ]
        words = tag("div", tag("h3", shown.where), tag("p", facts), *texts, *problem)
        return tag("article", words, tag("div", *images, class_="figures"), class_="row")
