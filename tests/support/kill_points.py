"""Every state in which SIGKILL could leave a store on disk, from one run."""

import os
import shutil
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def kill_points(store):
    """Yield a list that gets a copy of the store from before each rename or removal in it, by any thread.

    No handler has cleaned up in a copy. It lacks the lease, which a dead process would not hold.
    """
    copies, lock, parent = [], threading.RLock(), Path(tempfile.mkdtemp(dir=store.parent))

    def copying_first(change):
        def changed(path, *arguments, **options):
            if not str(path).startswith(f"{store}/"):
                return change(path, *arguments, **options)
            with lock:
                ignored = shutil.ignore_patterns("leases", "*.partial")
                copies.append(shutil.copytree(store, parent / str(len(copies)), ignore=ignored))
                return change(path, *arguments, **options)

        return changed

    with pytest.MonkeyPatch.context() as patch:
        for name in "replace", "rename", "remove":
            patch.setattr(os, name, copying_first(getattr(os, name)))
        yield copies
