"""A child that is forked while another thread is inside gemmsmith can still multiply."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gemmsmith

# Another thread takes every lock of ours while it imports a module, and never releases them.
WHILE_ALL_IS_HELD = """
import functools, gc, importlib.machinery, os, signal, threading, time
import numpy as np, gemmsmith as gs
from gemmsmith.runtime.native import compiler
from gemmsmith.core import forks

def multiply(side):
    x = np.ones((2000, side, side), np.float32)
    assert (gs.matmul(x, x) == side).all()

multiply(3)
LATE, inside = "gemmsmith.accuracy.bounds", threading.Event()
execute, parent = importlib.machinery.SourceFileLoader.exec_module, os.getpid()
properties = [each for each in gc.get_objects() if type(each) is functools.cached_property]
ours = [each for each in properties if hasattr(each, "lock") and "gemmsmith" in each.func.__module__]
locks = [*forks._locks, *(each.lock for each in ours)]

def stall(loader, module):
    if module.__name__ == LATE and os.getpid() == parent:
        for lock in locks:
            lock.acquire()
        with compiler._llvm().ffi.lib._lock:
            inside.set()
            time.sleep(0.2)
        time.sleep(0.2)
    execute(loader, module)

importlib.machinery.SourceFileLoader.exec_module = stall
threading.Thread(target=lambda: gs.error_bound(np.eye(8), np.eye(8)), daemon=True).start()
inside.wait()
if os.fork() == 0:
    signal.alarm(60)
    multiply(4)
    assert (gs.error_bound(np.eye(8), np.eye(8)) < 1).all()
    os._exit(0)
os._exit(os.wait()[1] != 0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_finds_no_lock_held():
    pytest.importorskip("llvmlite")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WHILE_ALL_IS_HELD], env=environment, check=True, timeout=120)


def test_every_lasting_lock_is_one_that_a_fork_frees():
    root = Path(gemmsmith.__file__).parent
    makers = {
        path.relative_to(root).as_posix() for path in root.rglob("*.py") if b"Lock()" in path.read_bytes()
    }
    # The first one's locks last for one call, and a fork waits for the second one's.
    assert makers == {"backends/cpu/threads.py", "runtime/native/compiler.py", "core/forks.py"}
