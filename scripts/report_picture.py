"""Draws the README's picture: python scripts/report_picture.py"""

import io
import re
from pathlib import Path

from rich.console import Console

import fxshard

console = Console(record=True, width=80, file=io.StringIO(), force_terminal=True)
console.print(fxshard.plan("examples/t5-11b", gpus=4, gpu="a100-80gb", pp=4, mode="train", batch=16, seq=256))
picture = console.export_svg(title="fxshard plan", unique_id="report")
# Without its web fonts, the picture fetches nothing.
Path("docs/report.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.S), encoding="utf-8")
