"""The largest inputs that are accepted. docs/data.md lists them."""

from omnistvg_jax.core.errors import UserError

SENTENCE_CHARACTERS = 5000
WORDS = 256  # For `:open`, which scores every word against every tube.
OBJECTS = 1000
HITS = 10_000
FRAMES = 10_000_000
SECONDS = 1_000_000
FPS = 1000
SIDE_PIXELS = 16384
TEXT_FILE_BYTES = 2 * 2**30
UPLOAD_BYTES = 8 * 2**30


def check(value: float, limit: int, what: str) -> None:
    """Raises if `value` exceeds `limit`. `what` is a template such as "it has {} objects"."""
    if value > limit:
        raise UserError(f"{what.replace('{}', f'{value:,}')}; the limit is {limit:,}.")


def check_rate(name: str, fps: float) -> None:
    if not 0 < fps <= FPS:
        raise UserError(f"{name} must be above 0 and at most {FPS}, not {fps}.")
