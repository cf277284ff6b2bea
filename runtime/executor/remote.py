"""A process that torchrun started inherits no files. It pins its machine's own, and is sent the updated weights."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runtime.executor.commands import LoadInPlace
from runtime.executor.processes.channel import Channel
from runtime.executor.processes.child import Member
from runtime.executor.processes.records import message
from runtime.model.config import ModelConfig
from runtime.model.loading.files import Files
from runtime.model.weight_updates.update_file import new_file, pieces_of, write_at


@message
class UpdatePiece(NamedTuple):
    """A piece of the update file. An update's pieces are sent before its `LoadInPlace`."""

    offset: int
    data: bytes

    def write(self, config: ModelConfig) -> None:
        assert config.updates_fd is not None
        write_at(config.updates_fd, self.offset, self.data)


class RemoteMember(Member):
    def __init__(self, name: str, channel: Channel, entry: str, argument: object, config: ModelConfig) -> None:
        self._updates_fd = config.updates_fd
        super().__init__(name, channel, entry, argument)

    def send(self, record: object) -> None:
        if isinstance(record, LoadInPlace) and record.changed and self._updates_fd is not None:
            for piece in pieces_of(self._updates_fd, record.changed):
                super().send(UpdatePiece(*piece))
        super().send(record)


def with_own_files(config: ModelConfig, updates_fd: int | None = None) -> ModelConfig:
    """Points a config from another machine at this one's files, which stay open for as long as this process lives."""
    pinned = Files.pin(map(Path, config.files.tensor_files))
    files = replace(config.files, tensor_files=pinned.tensor_files)
    if config.updates_fd is None:
        return replace(config, files=files)
    return replace(config, files=files, updates_fd=new_file() if updates_fd is None else updates_fd)
