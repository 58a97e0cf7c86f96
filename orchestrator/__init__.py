"""The driver: it plans the work, dispatches it to workers, and gathers what they return."""
