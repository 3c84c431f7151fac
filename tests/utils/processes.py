import os
import subprocess
import sys


def run_python(*args, cwd=None, **extra_env):
    """Run this interpreter with additional environment variables, and return its stdout."""
    env = {name: value for name, value in os.environ.items() if name != 'TRITON_INTERPRET'}
    result = subprocess.run(
        [sys.executable, *args], cwd=cwd, env={**env, **extra_env}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
