"""A refusal that an option would settle."""

from distrib.errors import UserError


class Unclear(UserError):
    """Keeps the problem apart from the advice, since only `prepare` and `train` take the options that it names."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem}; {advice}" if advice else problem)
        self.problem = problem
