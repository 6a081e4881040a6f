"""What can be wrong with a query or its features."""

from omnistvg_jax.queries import Query


def faults(query: Query) -> list[str]:
    """Returns what makes the query unusable."""
    found = [] if query.sentence.strip() else ["The sentence is empty; write one."]
    for start, end in query.windows:
        if start < 0 or start >= query.duration:
            found.append(
                f"A window starts at {start:g} s, outside the video's {query.duration:g} s. "
                "Times must be seconds."
            )
        elif end <= start:
            found.append(f"The window [{start:g}, {end:g}] must end after it starts.")
    return found


def length_fault(clips: int, duration: float, clip_seconds: float) -> str | None:
    if abs(clips - duration / clip_seconds) <= max(3, 0.25 * clips):
        return None
    return (
        f"{clips} features of {clip_seconds:g} s do not fit a duration of {duration:g} s. Correct "
        f"the duration, or set config.data.clip_seconds to about {duration / clips:.2g}."
    )
