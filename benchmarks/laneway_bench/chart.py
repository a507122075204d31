"""The chart shows each workload's headline figure as bars, in SVG."""

from html import escape

from laneway_bench.results import Results, format_number

_WIDTH, _BARS_X, _BARS_WIDTH, _LINE = 760, 130, 420, 20
_COLOURS = ("#1f6feb", "#2da44e", "#bf8700", "#8250df")
_BASELINE_COLOUR = "#8c959f"


def _svg_text(x: float, y: float, text: str, style: str = "") -> str:
    """Return an SVG text element, with its text escaped."""
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(text)}</text>'


def draw_chart(results: Results) -> str:
    """Return an SVG bar chart of each workload's main measurement, with a bar for each server."""
    baseline, parts, y = results.targets[-1], [], 8
    for row in results.headlines:
        y += _LINE
        better = "more" if row.unit.endswith("/s") else "less"
        parts.append(
            _svg_text(
                12, y, f"{row.title} ({row.figure}; {better} is better)", 'font-weight="bold"'
            )
        )
        longest = max(map(row.median, row.rounds)) or 1
        for index, target in enumerate(name for name in results.targets if name in row.rounds):
            y += _LINE
            width = max(1.0, _BARS_WIDTH * row.median(target) / longest)
            label = f"{format_number(row.median(target))} {row.unit}"
            colour = _BASELINE_COLOUR if target == baseline else _COLOURS[index % len(_COLOURS)]
            if target != baseline and (times := row.advantage(target, baseline)):
                label += f" ({format_number(times)}x)"
            parts += [
                _svg_text(_BARS_X - 8, y, target, 'text-anchor="end"'),
                f'<rect x="{_BARS_X}" y="{y - 12}" width="{width:.0f}" height="15" '
                f'fill="{colour}"/>',
                _svg_text(_BARS_X + width + 6, y, label),
            ]
        y += _LINE // 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 8}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
