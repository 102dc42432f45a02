"""Runs a generated program in a child process with limits. This is no security boundary."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

MEMORY, OUTPUT = 2**30, 2**20
# The mark is written last, so that a program cannot pass by exiting early. The alarm holds if the parent is killed.
_CHILD = """
import resource, signal, sys
path, mark, seconds, memory, output = *sys.argv[1:3], *map(int, sys.argv[3:])
for name, most in ("AS", memory), ("FSIZE", output), ("CPU", seconds), ("CORE", 0):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
signal.alarm(seconds)
exec(compile(open(path, "rb").read(), "program.py", "exec"), {"__name__": "program"})
open(mark, "w").close()
"""


def passes(program: str, timeout: float) -> bool:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as output:
        path, mark = Path(folder, "program.py"), Path(folder, uuid.uuid4().hex)
        path.write_bytes(program.encode(errors="replace"))
        limits = map(str, (math.ceil(timeout) + 1, MEMORY, OUTPUT))
        child = subprocess.Popen(
            [sys.executable, "-I", "-c", _CHILD, path, mark, *limits],
            cwd=folder,
            env={"HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(timeout)
            return mark.exists()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
