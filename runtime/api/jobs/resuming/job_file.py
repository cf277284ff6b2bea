"""`OUTPUT.job`, which makes resuming safe, and is the job's lock.

Its lines are JSON: the description, then [id, digest] as an input row starts, and [id, digest, "failed"] as one fails.
"""

import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime.api.jobs.output import journal
from runtime.api.jobs.resuming.description import CheckpointRules, Description
from runtime.api.jobs.resuming.upgrade import upgraded
from runtime.api.jobs.settings import Rules
from runtime.stored import Format, check_types

_FORMAT = Format("outrider-job", version=3)
_NEEDED = {"output format": str, "row rules": dict[str, Any], "checkpoint rules": dict[str, Any]}


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong in reading a job's own file into one message."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"cannot resume: {path} is not as a job wrote it") from error


def lock(fd: int, output: Path) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(f"another job is writing {output}") from None


class JobFile:
    def __init__(self, output: Path) -> None:
        """Takes the lock. The file lies beside the real output, so every symbolic link to that finds the same one."""
        self._output = output
        self.path = Path(f"{os.path.realpath(output)}.job")
        try:
            self._file = self.path.open("a+b")
        except OSError as error:
            raise ValueError(f"cannot write {output}: {error.strerror}") from error
        try:
            lock(self._file.fileno(), output)
        except ValueError:
            self._file.close()
            raise
        self._move_from_beside_a_link()

    def _is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    def _move_from_beside_a_link(self) -> None:
        """Moves the job file of an older release, which lay beside a symbolic link and not beside its target."""
        old_path = Path(f"{self._output}.job")
        if self._is_empty() and old_path.exists() and not old_path.samefile(self.path):
            with old_path.open("r+b") as old_file:
                lock(old_file.fileno(), self._output)
                shutil.copyfileobj(old_file, self._file)
            self.sync()
            old_path.unlink()

    def description(self) -> Description:
        """The recorded description of the job, upgraded to today's version."""
        with refusing_damage(self.path):
            header = next(journal.values_in(self._file), None)
        if header is None:
            raise ValueError(f"cannot resume {self._output}: {self.path}, which says what the job was, is missing")
        fields = _FORMAT.fields(header, self.path)
        check_types(fields, {"job": dict[str, Any]}, self.path, required=True)
        check_types(fields["job"], {"model weights": str}, self.path, required=True)
        with refusing_damage(self.path):
            description = upgraded(fields["job"], header["version"])
        check_types(description, _NEEDED, self.path, required=True)
        check_types(description["row rules"], Rules.__annotations__, self.path, required=True)
        check_types(description["checkpoint rules"], CheckpointRules.__annotations__, self.path, required=True)
        return description

    def entries(self) -> Iterator[tuple[str, str, bool]]:
        """The id and the digest of each row that has started or failed, and whether it failed."""
        with refusing_damage(self.path):
            for entry in itertools.islice(journal.values_in(self._file), 1, None):
                match entry:
                    case [str(key), str(digest), *outcome] if outcome in ([], ["failed"]):
                        yield key, digest, bool(outcome)
                    case _:
                        raise ValueError(entry)

    def begin(self, description: Description, permissions_of: Path) -> None:
        """Starts the file afresh. It takes the rows' permissions, since its ids and its template are as private."""
        self._file.truncate(0)
        journal.copy_permissions(permissions_of, self._file.fileno())
        journal.append(self._file.fileno(), [_FORMAT.stamp({"job": description})])
        self.sync()

    def add_entry(self, key: str, digest: str, has_failed: bool) -> None:
        journal.append(self._file.fileno(), [[key, digest, "failed"] if has_failed else [key, digest]])

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._is_empty():
            self.path.unlink(missing_ok=True)
        self._file.close()
