"""The one exception that the command line turns into a message instead of a traceback."""


class LabError(Exception):
    """Something that the user can put right, said in a sentence."""
