"""An actor between the workers and the driver, which therefore need no disk in common."""

from labelfleet.workers.finetuning.assignment import Checkpoint, Event, Refused
from labelfleet.workers.units import Model


class Mailbox:
    def __init__(self, state: Model | None) -> None:
        self.state, self.was_refused = state, False
        self.events: list[Event] = []

    def send(self, event: Event) -> None:
        if isinstance(event, Checkpoint):
            self.state = event.state
            # Checkpoints are large, and must not pile up behind a slow disk.
            self.events = [one for one in self.events if not isinstance(one, Checkpoint)]
        self.was_refused |= isinstance(event, Refused)
        self.events.append(event)

    def collect(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def refused(self) -> bool:
        return self.was_refused

    def latest(self) -> Model | None:
        return self.state
