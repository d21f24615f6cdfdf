import signal
import sys

import pytest

from kvexp.cli.main import main
from tests.runner.conftest import job, loads, no_mlflow  # noqa: F401


@pytest.fixture
def command(monkeypatch, capsys):
    """The real entry point, in this process: an exception that it lets through fails the test."""
    handler = signal.getsignal(signal.SIGTERM)
    # Hydra's set-up of logging closes every handler, and absl's, which ROUGE brings, then closes pytest's stream.
    monkeypatch.setattr("hydra._internal.logging_config.configure_logging", lambda config: None)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvexp", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    yield command
    signal.signal(signal.SIGTERM, handler)
