import subprocess
import sys
from pathlib import Path


def test_on_a_stand_in_device():
    """It changes torch for good, so it gets a process of its own."""
    scenarios = Path(__file__).with_name("stand_in") / "scenarios.py"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", scenarios], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:]
