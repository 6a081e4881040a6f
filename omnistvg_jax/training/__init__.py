"""The trainer. It knows a model only through its `Task`."""
