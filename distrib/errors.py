"""The one exception for mistakes that a user can fix."""


class UserError(Exception):
    """Its message names the cause and what to do. The command line prints it without a traceback."""


class Damaged(UserError):
    """A stored file is not whole. Training passes over such a checkpoint."""


class Diverged(UserError):
    """The loss or the weights are no longer finite. Tuning goes on to its next trial."""


class LiftTooLow(UserError):
    """An update was written, and its lift is clearly below `min_lift`. The command exits with status 3."""


class NightHeld(LiftTooLow):
    """An update was written without learning its rows. What handles status 3 for a low lift handles this too."""


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:400]
