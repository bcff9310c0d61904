"""Draws the table of the launch benchmark as an SVG bar chart.

It has no background, and its colours are mid-tones, so that it reads on a light or a dark page.
"""

from html import escape

from sections import Table

WIDTH, ROW, BAR = 720, 28, 18
TOP, LEFT, LONGEST_BAR = 36, 220, 350
INK, OURS, THEIRS = "#76808c", "#e8710a", "#9aa3ad"
TITLE = "Time to run /bin/true, from spawn to exit (median; shorter is better)"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(table: Table, conditions: str) -> str:
    medians = {name: float(median) for name, median, *_ in table[1:]}
    ratios = {name: ratio.split()[0] for name, _, _, ratio, *_ in table[1:]}
    height = TOP + ROW * len(medians) + 26
    parts = [f"<title>{TITLE}</title>", text(0, 18, TITLE, 'font-weight="600"')]
    for row, name in enumerate(sorted(medians, key=medians.__getitem__)):
        top, length = TOP + ROW * row, LONGEST_BAR * medians[name] / max(medians.values())
        ours = name.startswith("hutch")
        style = 'font-weight="600"' if ours else ""
        label = name.replace("`", "")
        parts += [
            text(LEFT - 10, top + 14, label, f'text-anchor="end" {style}'),
            f'<rect x="{LEFT}" y="{top}" width="{length:.1f}" height="{BAR}" rx="2" '
            f'fill="{OURS if ours else THEIRS}"/>',
            text(LEFT + length + 8, top + 14, f"{medians[name]:.2f} ms ({ratios[name]})", style),
        ]
    parts.append(
        text(0, height - 6, f"In brackets: {table[0][3].lower()}. {conditions}", 'font-size="12"')
    )
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="14" fill="{INK}">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
