import subprocess
import sys
from pathlib import Path


def test_the_checks_pass_on_the_simulated_device():
    """In another process: once torch has a second device, it keeps it."""
    checks = sorted(Path(__file__).parent.glob("checks/check_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *checks]
    child = subprocess.run(command, capture_output=True, text=True)
    assert checks and child.returncode == 0, child.stdout + child.stderr
