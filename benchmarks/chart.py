"""Draws docs/throughput.svg from the latest results of `benchmarks.throughput` and `benchmarks.video`."""

import json

from tests.support.cache import CACHE, ROOT

_PANELS = {
    "llamafactory-big": "LLaMA-Factory, 2048 x 2048 photos",
    "swift-big": "ms-swift, 2048 x 2048 photos",
    "llamafactory-video": "LLaMA-Factory, video",
    "swift-video": "ms-swift, video",
    "swift-qa": "ms-swift, InternVL tiles",
    "swift-ocr": "ms-swift, page scans that are fitted",
}
_OURS, _FLOOR, _STOCK = "#2f6fd0", "#c9ced6", "#7d8590"
_COLOURS = {"exact": _OURS, "fast": _OURS, "first epoch": _OURS, "later epoch": _OURS, "stock": _STOCK}
_COLOURS |= {"decoding alone": _FLOOR, "decoding every frame": _FLOOR}
_PANEL_WIDTH, _PANEL_HEIGHT, _LONGEST_BAR = 440, 160, 215


def panel(title: str, modes: dict[str, dict[str, float]]) -> str:
    most, shapes = max(mode["cpu_ms"] for mode in modes.values()), [f'<text y="16" font-weight="600">{title}</text>']
    for place, name in enumerate(sorted(modes, key=lambda name: name == "decoding alone")):
        top, width = 28 + 23 * place, round(_LONGEST_BAR * modes[name]["cpu_ms"] / most)
        label = name if name in _COLOURS else f"stock {name}"
        shapes += [
            f'<text x="137" y="{top + 13}" text-anchor="end">{label}</text>',
            f'<rect x="145" y="{top}" width="{width}" height="17" fill="{_COLOURS.get(name, _STOCK)}"/>',
            f'<text x="{151 + width}" y="{top + 13}">{modes[name]["cpu_ms"]:,.0f} ms</text>',
        ]
    return "\n".join(shapes)


def main() -> None:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _PANEL_WIDTH + 20} {3 * _PANEL_HEIGHT + 10}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for place, (name, title) in enumerate(_PANELS.items()):
        modes = json.loads((CACHE / "benchmarks" / f"{name}.json").read_text())
        left, top = 14 + place % 2 * _PANEL_WIDTH, 10 + place // 2 * _PANEL_HEIGHT
        lines += [f'<g transform="translate({left} {top})">', panel(title, modes), "</g>"]
    (ROOT / "docs" / "throughput.svg").write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    main()
