"""What is refused, as opposed to what is wrong."""


class UnsupportedModelError(ValueError, NotImplementedError):
    """A valid model that needs something which cannot be translated. The message names each such op."""
