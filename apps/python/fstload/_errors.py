"""One exception for each of fst-load's exit codes."""

from typing import ClassVar


class Error(Exception):
    """The base of fstload's exceptions. The message and `exit_code` are those of fst-load."""

    exit_code: ClassVar[int]


class SystemFailureError(Error, OSError):
    """A read, write, allocation or device call failed."""

    exit_code = 1


class UsageError(Error, ValueError):
    """The options are wrong, or the plan is impossible."""

    exit_code = 2


class CheckpointError(Error):
    """The checkpoint is missing or invalid."""

    exit_code = 3


class MissingFileError(CheckpointError, FileNotFoundError):
    """load_file found no such file. Callers of safetensors expect a FileNotFoundError."""


class IntegrityError(Error):
    """A checksum or value check failed."""

    exit_code = 4


class UnavailableError(Error):
    """The device or I/O engine asked for is not available."""

    exit_code = 5


class TooSlowError(Error):
    """The load was slower than min_gbps."""

    exit_code = 6


class LoadWarning(UserWarning):
    """A warning from a load's report."""


BY_EXIT_CODE = {error.exit_code: error for error in Error.__subclasses__()}
