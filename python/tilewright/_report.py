"""What an integration ran on Tilewright's kernels, and what it left to its host."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Calls:
    """How often an op ran on Tilewright's kernels, and how often and why it did not."""

    ran: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    messages: dict[str, str] = field(default_factory=dict)  # The latest refusal, by reason.

    @property
    def fell_back(self) -> int:
        return sum(self.reasons.values())


class Report(dict[str, Calls]):
    """The calls of each op. It prints as a table."""

    def __str__(self) -> str:
        lines = [f"{'op':<30}{'ran':>9}{'fell back':>11}  why"]
        for op, calls in self.items():
            why = ", ".join(f"{reason} ({count})" for reason, count in calls.reasons.most_common())
            lines.append(f"{op:<30}{calls.ran:>9}{calls.fell_back:>11}  {why}".rstrip())
            lines += [f"    {message}" for message in calls.messages.values()]
        return "\n".join(lines)
