"""The picture that comes with every run. It is drawn with Pillow, because a grid may have hundreds."""

import io
import math
from functools import cache

import numpy as np
from matplotlib import get_data_path
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from kvexp.errors import printable
from kvexp.results.analysis.summary import Summary

_SIZE = (800, 360)
_LEFT, _TOP, _RIGHT, _BOTTOM = 72, 70, 784, 312


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", 13, layout_engine=ImageFont.Layout.BASIC)


def budget_histogram(name: str, summary: Summary) -> bytes:
    """A bar for each layer's budget and a dot for each of its heads, as PNG."""
    kept = np.array(summary["kept_per_head"])  # [layer, KV head]
    ticks = MaxNLocator(5, integer=True).tick_values(0, max(kept.max(), 1))
    step, unit = (_RIGHT - _LEFT) / len(kept), (_BOTTOM - _TOP) / ticks[-1]
    image = Image.new("RGB", _SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.font = _font()
    for tick in ticks:
        draw.line([(_LEFT, y := _BOTTOM - tick * unit), (_RIGHT, y)], "#dddddd")
        draw.text((_LEFT - 8, y), f"{tick:,.0f}", "black", anchor="rm")
    for layer, heads in enumerate(kept):
        x = _LEFT + (layer + 0.5) * step
        draw.rectangle((x - 0.4 * step, _BOTTOM - heads.mean() * unit, x + 0.4 * step, _BOTTOM), "#9ecae1")
        for y in _BOTTOM - heads * unit:
            draw.ellipse((x - 2, y - 2, x + 2, y + 2), "#08306b")
        if layer % math.ceil(len(kept) / 9) == 0:
            draw.text((x, _BOTTOM + 8), str(layer), "black", anchor="mt")
    caption = "Pairs kept. Bars: mean over KV heads. Dots: single heads. Contexts average {:,.0f} tokens."
    draw.text((_LEFT, 12), printable(name), "black")
    draw.text((_LEFT, 34), caption.format(summary["context_tokens"]), "#555555")
    draw.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 28), "layer", "black", anchor="mt")
    image.save(buffer := io.BytesIO(), "png", compress_level=1)
    return buffer.getvalue()
