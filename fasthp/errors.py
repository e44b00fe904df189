"""The one exception that fasthp raises for a mistake that the user can correct."""


class InputError(ValueError):
    """A bad file, value or setting. The message names the cause and, where there is one, the fix."""
