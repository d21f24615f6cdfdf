import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]
COMPOSE = """\
from kvexp.cli.sweep import compose_grid
from kvexp.config import CONF
print(CONF, len(compose_grid(["experiment=structure_demotion", "press=knorm"], [], False)))
"""


def test_a_wheel_holds_every_file_and_finds_its_presets_from_any_folder(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    with ZipFile(wheel) as archive:
        archive.extractall(site)
    own = {path.relative_to(ROOT / "kvexp") for path in (ROOT / "kvexp").rglob("*.*") if path.suffix != ".pyc"}
    presets = {path.relative_to(ROOT) for path in (ROOT / "conf").rglob("*.yaml")}
    assert {path.relative_to(site / "kvexp") for path in (site / "kvexp").rglob("*.*")} == own | presets

    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", COMPOSE], cwd=tmp_path, env=environment, text=True)
    assert output == f"{site / 'kvexp' / 'conf'} 2\n"
