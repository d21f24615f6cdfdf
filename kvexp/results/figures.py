"""Pictures, as bytes. They use Matplotlib's object interface, so no backend or global state is touched."""

import io

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kvexp.results.summary import Summary

# Names come from the user: a dollar sign in one is not mathematics.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


@matplotlib.rc_context(_STYLE)
def budget_histogram(name: str, summary: Summary) -> bytes:
    """A bar for each layer's budget and a dot for each of its heads, as PNG."""
    kept = np.array(summary["kept_per_head"])  # [layer, KV head]
    layers = np.arange(len(kept))
    figure = Figure(figsize=(8, 3.6))
    axes = figure.add_axes((0.09, 0.13, 0.89, 0.71))
    axes.vlines(layers, 0, kept.mean(1), color="#9ecae1", linewidth=400 / (len(kept) + 1), label="mean over heads")
    axes.plot(layers.repeat(kept.shape[1]), kept.ravel(), ".", color="#08306b", markersize=4, label="one KV head")
    axes.set(xlabel="layer", ylabel="pairs kept", xlim=(-1, len(kept)), ylim=(0, max(kept.max(), 1) * 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, prune="both"))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    figure.text(0.09, 0.94, name, weight="bold")
    caption = f"Bars: mean over KV heads. Dots: single heads. Contexts average {summary['context_tokens']:,.0f} tokens."
    figure.text(0.09, 0.885, caption, color="#555555")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 2})
    return buffer.getvalue()
