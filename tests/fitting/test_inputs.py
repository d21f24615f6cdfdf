"""What a fit is given: presets, texts, folders, and mistakes."""

import json
import shlex
from random import Random

import pytest

import kvexp
from kvexp.cli.sweep import compose_grid
from kvexp.data.load import load_rows
from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.fitting.job import plan_jobs
from tests.fitting.conftest import PRESSES
from tests.support.models import save_model
from tests.support.runs import text


def write_rows(path, seeds):
    path.write_text("".join(json.dumps({"context": text(90, s), "question": "?", "answer": "a"}) + "\n" for s in seeds))
    return "dataset=file", f"dataset.path={path}"


def score(shop, *overrides):
    fitted = "press=kvzap_linear", f"press.checkpoint={shop.to}", f"model.name={shop.model}", "model.check=false"
    words = {word.partition("=")[0]: word for word in (*fitted, *overrides)}.values()
    return kvexp.run(*words, f"output_dir={shop.output}", "max_new_tokens=1")["status"][0]


def test_a_row_that_was_fitted_on_is_not_scored(shop, tmp_path, no_mlflow):
    shop.fit("kvzap_linear", *write_rows(tmp_path / "fitted.jsonl", range(4)))
    with pytest.raises(KvexpError, match="was fitted on the context of row 2"):
        score(shop, *write_rows(tmp_path / "mixed.jsonl", [7, 8, 1]))
    assert score(shop, *write_rows(tmp_path / "other.jsonl", [7, 8])) == "complete"
    assert str(tmp_path) not in (shop.to / "fit.json").read_text()


@pytest.mark.parametrize("line", ["Sentence {} goes on for long enough to count. ", "第{}号。", "{}\n"])
def test_a_text_that_was_fitted_on_is_not_scored_in_passages_of_another_length(shop, tmp_path, no_mlflow, line):
    books = tmp_path / "fitted.txt", tmp_path / "other.txt"
    for book in books:
        book.write_text("".join(line.format(Random(f"{book.name}{n}").random()) for n in range(60)))
    passages = "dataset=text", "dataset.continuation=20"
    shop.fit("kvzap_linear", *passages, f"dataset.path={books[0]}", "dataset.length=400", "fit.length=500")
    with pytest.raises(KvexpError, match="was fitted on the context"):
        score(shop, *passages, f"dataset.path={books[0]}", "dataset.length=333")
    assert score(shop, *passages, f"dataset.path={books[1]}", "dataset.length=1000", "dataset.limit=1") == "complete"


def test_a_checkpoint_of_another_press_is_refused_and_one_of_other_weights_is_noted(shop, tmp_path, no_mlflow, capsys):
    shop.fit("restorekv", "fit.steps=1", "fit.contexts=2")
    small = "dataset=short", "dataset.tasks=tokens_64"
    with pytest.raises(KvexpError, match="was fitted for press=restorekv, not restorekv_plus"):
        score(shop, "press=restorekv_plus", *small)
    assert not any(str(shop.model) in path.read_text() for path in shop.to.glob("*.json"))
    assert score(shop, "press=restorekv", *small) == "complete"
    assert "other weights" not in capsys.readouterr().err
    assert score(shop, "press=restorekv", f"model.name={save_model(tmp_path / 'other', seed=1)}", *small) == "complete"
    assert "was fitted for other weights: tiny" in capsys.readouterr().err


def test_rows_need_no_answers_and_one_that_cannot_be_cut_is_named_at_once(shop, tmp_path, loads):
    rows = [{"context": text(90, seed), "question": "?", "system": "Be brief. " * seed} for seed in (1, 2, 30)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    file = "dataset=file", f"dataset.path={tmp_path / 'rows.json'}"
    with pytest.raises(KvexpError, match=r"row 2 .* fit\.length is 160"):
        shop.fit("kvzap_linear", *file)
    assert not loads
    assert len(shop.fit("kvzap_linear", *file, "fit.length=500").job.texts) == 3


@pytest.mark.parametrize("dataset", ["practice", "synthetic"])
def test_a_generated_dataset_gives_a_fit_other_rows_than_a_grid(shop, dataset):
    [job], _ = plan_jobs(shop.grid("kvzap_linear", f"dataset={dataset}", "dataset.limit=2"))
    scored = load_rows(job.settings.dataset, seed=0, count_tokens=lambda text: len(job.source.prompter.encode(text)))
    fitted = {each.asked[0].context for each in job.texts}
    assert len(fitted) == 8
    assert not fitted & {row.context for row in scored}


def test_practice_contexts_have_their_length_and_hold_their_answers():
    [settings] = compose_grid(["dataset=practice", "dataset.limit=3", "dataset.length=400"], [], False)
    rows = list(load_rows(settings.dataset, seed=5, count_tokens=lambda text: len(text.split()) + len(text) // 9))
    assert len(rows) == 4 * len({row.context for row in rows}) == 4 * 4 * 3
    for row in rows:
        assert 180 < len(row.context.split()) + len(row.context) // 9 <= 404
        assert f"{row.answer_prefix} {row.answers[0]}." in row.context


def test_the_papers_preset_has_their_recipes_and_a_key_overrides_it():
    [settings] = compose_grid(["fit=paper", "fit.rank=4"], [], False)
    published = {
        "fastkvzip": {"steps": 5000, "batch_tokens": 1000, "learning_rate": 0.2},
        "kvzap_linear": {"length": 1250, "tokens": 500, "ridge": 1},
        "kvzap_mlp": {"epochs": 15, "batch_tokens": 512, "learning_rate": 5e-3, "width": 512},
        "restorekv": {"steps": 5000, "learning_rate": 2e-4, "warm_up": 50, "restore_tokens": 8, "rank": 4},
    }
    assert all(recipe.items() <= settings.fit.recipe(method).items() for method, recipe in published.items())


@pytest.mark.parametrize("press", ["kvzap_mlp_layer", "kvzap_linear", "fastkvzip", "restorekv_plus"])
def test_the_command_that_a_missing_checkpoint_prints_makes_one(shop, tiny, command, press):
    with pytest.raises(MeaninglessCell) as raised:
        tiny.cell(press)
    printed = shlex.split(str(raised.value).partition("python -m kvexp ")[2].replace("FOLDER", str(shop.to)))
    fitted = printed[1].removeprefix("press=")
    assert not command(*printed, "fit.contexts=2", f"output_dir={shop.output}", *PRESSES[fitted].split())[0]
    assert not tiny.cell(f"{press} press.checkpoint={shop.to}").press.fault


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("press=snapkv", "press=snapkv has nothing that fit can train"),
        ("press=qfilter", "has nothing that fit can train"),
        ("fit.to=null", "set fit.to=FOLDER"),
        ("fit.rank=2", "fit.rank is not in the recipe of kvzap_linear"),
        ("fit.contexts=0", "fit.contexts"),
        ("fit.held_out=1", "fit.held_out"),
        ("fit.stepz=3", "stepz"),
        ("fit=slow", "slow"),
        ("press.checkpoint=somewhere", "A fit starts afresh"),
        ("quant=int8", "a fit takes no quant"),
        ("query_aware=true", "a fit takes no query_aware"),
        ("experiment=leaderboard", "a fit takes no experiment"),
        ("fit.to=/", "would hold output_dir too"),
        ("-m seed=1,2", "may vary press= alone"),
        ("dataset=synthetic dataset.tasks=[vt] dataset.limit=1", "needs two different contexts"),
    ],
)
def test_a_mistake_is_named_before_anything_is_loaded_or_written(shop, command, loads, overrides, message):
    code, _, err = command("fit", *shop.arguments("kvzap_linear", *overrides.split()))
    assert (code, message in err, loads, shop.to.exists()) == (1, True, [], False), err


def test_fit_keys_are_refused_in_a_run(shop):
    with pytest.raises(KvexpError, match="fit= belongs to the command"):
        kvexp.run("fit=quick", f"output_dir={shop.output}")


def test_nothing_in_the_folder_is_overwritten(shop):
    shop.fit("kvzap_linear")
    weights = shop.weights()
    with pytest.raises(KvexpError, match="holds another fit"):
        shop.fit("kvzap_linear", "fit.ridge=2")
    assert shop.weights() == weights
    for path in shop.to.iterdir():
        path.rename(path.with_stem("mine"))
    with pytest.raises(KvexpError, match=r"other files, such as mine\.json"):
        shop.fit("kvzap_linear")


def test_weights_that_were_lost_are_fitted_again_and_only_a_fits_own_files_are_deleted(shop):
    shop.fit("kvzap_linear")
    weights, thesis = shop.weights(), shop.to / "unfinished" / "thesis.tex"
    (shop.to / "model.safetensors").unlink()
    thesis.parent.mkdir()
    thesis.write_text("mine")
    shop.fit("kvzap_linear")
    assert (shop.weights(), list(thesis.parent.iterdir())) == (weights, [thesis])


def test_a_loss_that_diverges_stops_the_fit_without_a_checkpoint(shop):
    with pytest.raises(KvexpError, match=r"the loss is (nan|inf) .* Lower fit\.learning_rate"):
        shop.fit("kvzap_mlp", "fit.learning_rate=1e30")
    assert [path.name for path in shop.to.iterdir()] == ["unfinished"]
