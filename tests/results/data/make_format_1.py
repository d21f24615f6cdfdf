"""How `format_1/` was made, in a checkout of 0.1.0: python make_format_1.py FOLDER

Never run it again with a later release: every release must open what 0.1.0 wrote.
"""

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path

import kvexp
from tests.support.models import save_model
from tests.support.runs import text

FAULTY = """\
from kvexp.errors import KvexpError
from kvexp.presses import Scorer

class Faulty(Scorer):
    def score(self, layer):
        if layer.keys.shape[1] == 43:
            raise KvexpError("a fault")
        return layer.values.norm(dim=-1)
"""

if __name__ == "__main__":
    assert kvexp.__version__ == "0.1.0"
    target = Path(sys.argv[1]).resolve()
    os.chdir(tempfile.mkdtemp())
    save_model(Path("model"))
    Path("presets/press").mkdir(parents=True)
    Path("presets/faulty.py").write_text(FAULTY)
    Path("presets/press/faulty.yaml").write_text("scorer: faulty.Faulty")
    rows = [
        {"context": text(40 + i, i), "question": "谁?", "answer": [*"cg", "rope"], "task": "ab"[i % 2]}
        for i in range(4)
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, [*rows, rows[0]])))
    common = "model.name=model", "dataset=file", "dataset.path=rows.jsonl", "max_new_tokens=8", "save_masks=true"
    kvexp.run(*common, "press=no_press,knorm", "press.structure_demotion=0,0.25", "fidelity=true")
    kvexp.run(*common, "press=no_press,faulty", "fidelity=true", config_dir="presets")
    kvexp.run(*common, "press=knorm", "budget=8", "dataset.limit=1", "dataset.metric=none")

    runs = kvexp.load_runs()
    columns = ["row", "prediction", "score", "achieved_ratio", "kl", "keep"]
    expected = json.loads(
        runs.filter(regex="^(run|grid|press|status|score/mean|vs_.*/mean|keep_rate/answer)$").to_json(orient="records")
    )
    for line in expected:
        line["rows"] = json.loads(kvexp.load_predictions(line["run"]).filter(columns).to_json(orient="records"))
    target.mkdir(exist_ok=True)
    (target / "expected.json").write_text("[\n" + ",\n".join(map(json.dumps, expected)) + "\n]\n")
    (target / "results.db.gz").write_bytes(gzip.compress(Path("outputs/results.db").read_bytes()))
    print(Path.cwd())
