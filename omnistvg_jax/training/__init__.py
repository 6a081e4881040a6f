"""The trainer, and a run's evaluation. They know only `Task` and `Model`."""
