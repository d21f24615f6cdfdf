"""The tutorial's own code blocks, in their order, on a tiny model."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
SMALL = "dataset.length=420", "dataset.limit=1", "max_new_tokens=2"  # a token is a byte here


def first_column(markdown):
    return re.findall(r"^\| (.+?) +\|", markdown, re.MULTILINE)


def test_the_tutorial_ends_in_its_table(command, tiny_folder, no_mlflow, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # no second process for MLflow
    printed = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL, re.DOTALL):
        if named := re.match(r"[#%] (\S+)\n", code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code.replace("smollm2_135m", str(tiny_folder)), {})
            printed.append(capsys.readouterr().out)
        elif code.startswith("python -m kvexp"):
            words = shlex.split(code.replace("\\\n", ""))[3:]
            status, out, error = command(*words, *[f"model.name={tiny_folder}", *SMALL] * ("-m" in words))
            assert status == 0, error
            printed.append(out)
        elif shutil.which("pdflatex"):
            log = subprocess.check_output(code, shell=True, stdin=subprocess.DEVNULL, text=True, errors="replace")
            assert "Output written on paper.pdf" in log and "Overfull" not in log

    dropped, summary, comparison, _ = printed
    assert re.search(r"^\['.+'\]$", dropped, re.MULTILINE)
    assert len(re.findall(r"^\w{8}  (?:no_press|kvzip|value_norm) ", summary, re.MULTILINE)) == 13
    assert re.findall(r"^ratio=(\S+)", comparison, re.MULTILINE) == ["0.25", "0.5", "0.75"]
    tables = Path("paper/results/tables")
    assert first_column((tables / "main.md").read_text()) == first_column(TUTORIAL)
    assert "Above or below kvzip" in (tables / "main.tex").read_text()
