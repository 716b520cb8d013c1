"""The parts of race.py.

Only child, loaders, reference and ceilings import PyTorch, and only child processes import those: the
directing process stays small and never holds a GPU context.
"""


class RaceError(Exception):
    """A run or a case that cannot go ahead; the text is the reason that the results give."""
