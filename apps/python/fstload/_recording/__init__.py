"""Lets an engine's own loading code say where each slice of a checkpoint goes, and copies it there with fst.

Nothing here knows an engine or a model. See `Recorder`.
"""

from fstload._recording.interception import unobserved
from fstload._recording.recorder import Recorder, Totals

__all__ = ["Recorder", "Totals", "unobserved"]
