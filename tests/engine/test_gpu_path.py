import os
import subprocess
import sys
from pathlib import Path


def test_on_a_stand_in_device():
    """It changes torch for good, so it gets a process of its own."""
    scenarios = Path(__file__).with_name("stand_in") / "scenarios.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", scenarios]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stdout[-6000:]
