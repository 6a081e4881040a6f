"""The checks that the commands `check`, `prepare` and `score` apply to their input."""
