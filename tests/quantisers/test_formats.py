"""Each quantiser's numbers and bytes, against hqq, theory and tensors that are really packed."""

import json
import math

import numpy as np
import pytest
import torch

from kvexp.config import QuantSettings
from kvexp.presets import choices, load_preset
from kvexp.presses.catalog import build_quantiser
from kvexp.presses.quantisers import KIVI, Integers, TurboQuant
from kvexp.presses.quantisers.integers import encode
from kvexp.presses.quantisers.turboquant import centroids, hadamard
from tests.quantisers.record_hqq import PATH, sample
from tests.support.models import drawn

NAMES = [name for name in choices("quant", []) if name != "none"]


def preset(name, **options):
    return build_quantiser(QuantSettings(**load_preset("quant", name) | options))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_codes_are_hqqs(bits):
    recorded, x = json.loads(PATH.read_text()), sample()
    for name, quantiser, axis in ("by token", Integers(key_bits=bits), -1), ("by channel", KIVI(key_bits=bits), -2):
        codes = torch.tensor(list(bytes.fromhex(recorded[f"{bits} bits, {name}"]))).view(32, 32).movedim(-1, axis)
        assert encode(x, bits, axis)[0].equal(codes.float())
        low, high = x.amin(axis, keepdim=True), x.amax(axis, keepdim=True)
        step = ((high - low) / (2**bits - 1)).half().float()
        torch.testing.assert_close(quantiser.read_back(x, "keys"), low.half().float() + step * codes)


def test_the_centroids_are_lloyd_and_maxs():
    assert centroids(1) == pytest.approx([-math.sqrt(2 / math.pi), math.sqrt(2 / math.pi)])
    assert centroids(2) == pytest.approx([-1.510, -0.453, 0.453, 1.510], abs=1e-3)


@pytest.mark.parametrize("head_dim", [768, 1024])  # the values are a limit: shorter unit vectors have lighter tails
@pytest.mark.parametrize(("bits", "distortion"), [(1, 0.363), (2, 0.118), (3, 0.035), (4, 0.0095)])
def test_turboquants_error_is_the_analytic_one(head_dim, bits, distortion):
    x = drawn(0, "keys", (200, head_dim)) * drawn(0, "norms", (200, 1)).exp()
    found = TurboQuant(key_bits=bits).read_back(x, "keys")
    torch.testing.assert_close(found.norm(dim=1), x.norm(dim=1), rtol=1e-3, atol=0)
    # The centroids' vector has the length sqrt(1 - distortion), and reading back stretches it to 1.
    error = ((found - x).square().sum(1) / x.square().sum(1)).mean()
    assert float(error) == pytest.approx(2 - 2 * math.sqrt(1 - distortion), rel=0.025)


def pack(codes, bits):
    """Each row on its own, in whole bytes."""
    return np.packbits((codes.numpy().astype(np.uint8)[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1), 1)


def unpack(packed, bits, count):
    return torch.tensor(np.unpackbits(packed, 1)[:, : count * bits].reshape(-1, count, bits) @ 2 ** np.arange(bits))


def packed_integers(x, bits, axis, size):
    """What is stored of `x[token, channel]`, and what that alone reads back as."""
    codes, steps, lows = (torch.cat(same, axis) for same in zip(*(encode(g, bits, axis) for g in x.split(size, axis))))  # noqa: B905
    stored = pack(codes, bits), steps.half(), lows.half()
    step, low = (part.float().repeat_interleave(size, axis)[: len(x), : x.shape[1]] for part in stored[1:])
    return stored, low + step * unpack(stored[0], bits, x.shape[1])


def packed_directions(x, bits):
    rotation, levels = hadamard(x.shape[1]).float(), torch.tensor(centroids(bits)) / math.sqrt(x.shape[1])
    codes = (torch.nn.functional.normalize(x)[..., None, :] @ rotation).mT.sub(levels).abs().argmin(-1)
    stored = pack(codes, bits), x.norm(dim=1, keepdim=True).half()
    return stored, torch.nn.functional.normalize(levels[unpack(stored[0], bits, x.shape[1])]) @ rotation.T * stored[1]


@pytest.mark.parametrize("head_dim", [12, 80])
@pytest.mark.parametrize("name", NAMES)
def test_the_bytes_are_those_of_packed_tensors(name, head_dim):
    x, quantiser = drawn(1, "pairs", (64, head_dim)), preset(name, **{} if name == "fp8" else {"value_bits": 3})
    for kind in ("keys", "values"):
        bits = getattr(quantiser, f"{kind[:-1]}_bits", 8)
        if name == "fp8":
            stored, found = [x.to(torch.float8_e4m3fn)], x.to(torch.float8_e4m3fn).float()
        elif name.startswith("turboquant"):
            stored, found = packed_directions(x, bits) if kind == "keys" else packed_integers(x, bits, 1, head_dim)
        else:
            stored, found = packed_integers(x, bits, 0 if name.startswith("kivi") and kind == "keys" else 1, 32)
        torch.testing.assert_close(quantiser.read_back(x, kind), found)
        groups = 64 // quantiser.key_group * quantiser.group_bytes(head_dim) * (kind == "keys")
        assert 64 * quantiser.nbytes(kind, head_dim) + groups == sum(part.nbytes for part in stored)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [0.0, -3.0, 1e-30, 1e6])
def test_constant_groups_stay_finite(name, value):
    quantiser, x = preset(name), torch.full((2, 32, 8), value)
    for kind in ("keys", "values"):
        found = quantiser.read_back(x, kind, quantiser.calibrate(x, kind))
        assert found.isfinite().all()
        if abs(value) < 1e4 and not (kind == "keys" and name.startswith("turboquant")):
            torch.testing.assert_close(found, x)
