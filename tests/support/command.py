"""Running the command line as a user would, but in this process."""

import contextlib
import io
import json
from dataclasses import dataclass

from samebits.cli import main


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def samebits(*arguments):
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code or 0
    return Outcome(status, stdout.getvalue(), stderr.getvalue())
