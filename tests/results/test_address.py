"""No message shows a secret of MLFLOW_TRACKING_URI. Every address is a closed port of this machine, or a file."""

import socket

import pytest

from kvexp.results.mlflow.address import public_uri, without_secrets
from kvexp.results.publish import publish
from tests.results.stand_ins import fill, make_cell, make_rows


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("http://me:hunter2@HERE", "Connection refused"),
        ("http://hunter2@HERE/mlflow", "Connection refused"),
        ("http://me:hun@ter2@HERE", "Connection refused"),
        ("http://HERE/?token=hunter2&v=1", "Connection refused"),
        ("http://HERE#hunter2", "Connection refused"),
        ("http://HERE/hunter2@HERE", "%2F"),  # as a user, 127.0.0.1; as a password, the port and all that follows
        ("http://HERE?hun#ter2@HERE", "%3F"),
        ("htp://me:hun/ter2@HERE?key=hunter2", "htp://"),
    ],
)
def test_a_failure_names_its_cause_and_no_secret(store, monkeypatch, capfd, uri, cause):
    monkeypatch.setattr("kvexp.results.report.page.write_report", lambda *arguments: arguments[-1].write_text(""))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.replace("HERE", f"127.0.0.1:{closed.getsockname()[1]}"))
        problem = publish(store, fill(store, [make_cell()], make_rows())).problem
    shown = problem + "".join(capfd.readouterr())
    assert cause in problem and "hun" not in shown and "ter2" not in shown


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("postgresql://me:p/ss%40word@db.example:5432/runs?sslpassword=hunter2", "postgresql://db.example:5432/runs"),
        ("https://mlflow.example/~me@lab", "https://mlflow.example/~me@lab"),
        ("sqlite:////home/me@lab/mlflow.db", "sqlite:////home/me@lab/mlflow.db"),
        ("databricks", "databricks"),
    ],
)
def test_what_is_shown_of_an_address(monkeypatch, uri, public):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert public_uri() == public and without_secrets(f"at {uri}.") == f"at {public}."


def test_secrets_are_hidden_however_a_library_quotes_them(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:p%2Fssword@mlflow.example?token=hunter2&v=1")
    text = "'p/ssword' refused on 127.0.0.1; GET /api?v=1&token=hunter2"
    assert without_secrets(text) == "'***' refused on 127.0.0.1; GET /api?v=1&token=***"
