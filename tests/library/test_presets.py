"""The library reads the presets as Hydra composes them."""

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from kvexp.config import CONF
from kvexp.errors import KvexpError
from kvexp.presets import choices, load_preset


def test_every_preset_equals_hydras():
    with initialize_config_dir(str(CONF), version_base=None):
        for group in ("press", "model", "sampling"):
            assert choices(group, [])
            for name in choices(group, []):
                assert load_preset(group, name) == OmegaConf.to_container(compose(f"{group}/{name}")[group]), name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("defaults: [snapkv]\nwindow_size: 8", {"scorer": "SnapKV", "window_size": 8, "kernel_size": 5}),
        ("defaults: [_self_, knorm]\nscorer: TOVA", {"scorer": "Knorm"}),
        ("a: 1e-3\nb: ${press.a}", {"a": 0.001, "b": 0.001}),
        ("defaults: [mine]", "must list other presets"),
        ("defaults: [{model: qwen3_8b}]", "must list other presets"),
        ("defaults: [snapvk]", "Did you mean snapkv"),
        ("a: ${ratio}", "cannot read press=mine"),
        ("a: [", "cannot read press=mine"),
        ("- a", "keys and values"),
    ],
)
def test_a_users_preset(tmp_path, text, expected):
    (tmp_path / "press").mkdir()
    (tmp_path / "press" / "mine.yaml").write_text(text)
    if isinstance(expected, dict):
        assert load_preset("press", "mine", [tmp_path]) == expected
    else:
        with pytest.raises(KvexpError, match=expected):
            load_preset("press", "mine", [tmp_path])
