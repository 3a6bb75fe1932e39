"""HTML for notebooks. It has no colours, so it suits any theme, and all text is escaped."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opwire_ops.inference import Inference

_MAX_ROWS = 200
_LEFT = 'style="text-align:left"'


def code(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def note(text: str) -> str:
    return f"<p><small>{escape(text)}</small></p>"


def table(title: str, heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Nothing if there are no rows."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(f'<{tag} {_LEFT}>{escape(str(c))}</{tag}>' for c in cells)}</tr>"

    body = "".join(line("td", row) for row in rows[:_MAX_ROWS])
    rest = note(f"And {len(rows) - _MAX_ROWS:,} more.") if len(rows) > _MAX_ROWS else ""
    caption = f'<caption style="caption-side:top;text-align:left"><b>{escape(title)}</b></caption>'
    head = f"<thead>{line('th', heading)}</thead>"
    return f"<table>{caption}{head}<tbody>{body}</tbody></table>{rest}" if rows else ""


def inference_as_html(found: Inference) -> str:
    names = found.output_names or map(str, range(len(found.outputs)))
    tensors = [("input", name, found.values[name]) for name in found.input_names]
    tensors += [("output", name, spec) for name, spec in zip(names, found.outputs)]
    conditions = [
        ("assumes" if each.assumed else "requires", each, each.node, each.reason)
        for each in found.constraints
    ]
    symbols = [(each, each.bounds, each.origin) for each in found.symbols]
    parts = [
        table("Shapes", ("", "name", "type"), tensors),
        table("Constraints", ("", "condition", "node", "reason"), conditions),
        table("Symbols", ("name", "bounds", "origin"), symbols),
        table("Diagnostics", ("remark",), [(each,) for each in found.diagnostics]),
    ]
    if found.memory and found.memory.peak_bytes is not None:
        parts.append(note(f"Peak memory is at most {found.memory.peak_bytes:,} bytes."))
    return "".join(parts)
