"""Recording is slow, so a function that gains nothing by it is left alone for longer and longer."""

from dataclasses import dataclass

_MOST_UNPAID = 4  # recordings that replays have not made up for
_FIRST_PAUSE, _GROWTH = 200, 16  # calls


@dataclass
class BackOff:
    payback: int  # the replays that make up for one recording
    unpaid: float = 0
    pauses: int = 0
    until: int = 0  # the call at which the pause ends, or 0 if there is none

    def note_recording(self) -> None:
        self.unpaid += 1

    def note_bad_sign(self) -> None:
        """For what seldom passes: an obstacle, or a float that differs. Two of them are enough."""
        self.unpaid += 1.5

    def note_replay(self, count: int = 1) -> None:
        self.unpaid = max(0, self.unpaid - count / self.payback)
        if self.unpaid <= _MOST_UNPAID:
            self.until, self.pauses = 0, self.pauses if self.unpaid else 0

    def allows_recording(self, call: int) -> bool:
        if self.until and call >= self.until:  # one more try
            self.unpaid, self.until = _MOST_UNPAID, 0
        elif not self.until and self.unpaid > _MOST_UNPAID:
            self.until = call + _FIRST_PAUSE * _GROWTH**self.pauses
            self.pauses += 1
        return not self.until
