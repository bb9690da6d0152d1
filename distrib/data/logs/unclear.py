"""A question: a refusal that an option would settle."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from distrib.errors import UserError


class Unclear(UserError):
    """Each choice is one or more options, which work when they are added to the command as they are printed."""

    def __init__(self, problem: str, *choices: str, hint: str = "") -> None:
        super().__init__(f"{problem}; add {' or '.join(choices)}" + (f" ({hint})" if hint else ""))
        self.problem, self.choices = problem, choices


def typed_option(key: str, value: str) -> str:
    """As it is typed in a shell."""
    return f'{key}="{value}"' if "'" in value and not re.search(r'["$`\\!]', value) else f"{key}={shlex.quote(value)}"


@contextmanager
def without_options(advice: str) -> Iterator[None]:
    """For a file whose command does not take the options of `prepare`."""
    try:
        yield
    except Unclear as error:
        raise UserError(f"{error.problem}; {advice}") from error
