"""Keeps a `baton` command running, and asks it one thing after another.

The command has FFmpeg and sets libtorch up in its own way, and neither enters this process.
"""

import importlib.util
import json
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any


def _program() -> list[str]:
    beside = Path(__file__).with_name("baton")
    if beside.is_file():
        return [str(beside)]
    if importlib.util.find_spec("baton_cli") is None:
        raise RuntimeError("this package lacks the `baton` command. Install Baton's wheel")
    return [sys.executable, "-c", "import baton_cli; baton_cli.main()"]


def _stop(process: subprocess.Popen[str], parent: int) -> None:
    if os.getpid() == parent:
        process.kill()
        with suppress(OSError):
            process.communicate()


class Command:
    """Starts `baton answer`, and starts it anew after an interrupt, a crash or a fork."""

    def __init__(self, *arguments: str) -> None:
        self._arguments, self._folder, self._lock = arguments, Path.cwd(), threading.Lock()
        self.greeting = self._start()

    def ask(self, request: object) -> Any:
        line = json.dumps(request)
        with self._lock:
            if self._parent != os.getpid() or self._process.poll() is not None:
                self.greeting = self._start()
            return self._exchange(line)

    def close(self) -> None:
        self._finalizer()

    def _start(self) -> Any:
        self._parent = os.getpid()
        # In a session of its own, it gets no Ctrl-C that is meant for other work.
        self._process = subprocess.Popen(
            [*_program(), "answer", *self._arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            cwd=self._folder,
            start_new_session=True,
        )
        self._finalizer = weakref.finalize(self, _stop, self._process, self._parent)
        return self._exchange(None)

    def _exchange(self, line: str | None) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        try:
            if line is not None:
                print(line, file=requests, flush=True)
            text = replies.readline()
            if not text:
                raise RuntimeError(f"the `baton` command ended with status {self._process.wait()}")
        except BaseException:
            # Its late reply would pass for that to the next request.
            self.close()
            raise
        reply = json.loads(text)
        if "error" in reply:
            raise (ValueError if reply["is_bad_input"] else RuntimeError)(reply["error"])
        return reply["ok"]
