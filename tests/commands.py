"""A plugin for tests of the commands."""

import gc
import runpy
import signal
import sys
from subprocess import CompletedProcess

import pytest


@pytest.fixture
def command(monkeypatch, capfd, caplog):
    """Runs a module or a script as `python` would, but in this process, which saves importing torch each time."""

    def run_as_main(program, *arguments):
        monkeypatch.setattr(sys, "argv", [program, *arguments])
        monkeypatch.delitem(sys.modules, program, raising=False)
        handler, thresholds = signal.getsignal(signal.SIGTERM), gc.get_threshold()
        status = 0
        try:
            (runpy.run_path if program.endswith(".py") else runpy.run_module)(program, run_name="__main__")
        except SystemExit as ending:
            status = ending.code
        finally:
            signal.signal(signal.SIGTERM, handler)
            gc.set_threshold(*thresholds)
            gc.unfreeze()
        stdout, stderr = capfd.readouterr()
        return CompletedProcess(arguments, status, stdout, caplog.text + stderr)

    return run_as_main
