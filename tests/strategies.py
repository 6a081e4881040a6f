"""Hypothesis strategies for annotations."""

import numpy as np
from hypothesis import strategies as st

from omnistvg_jax.formats.grounding import Annotation, Tube

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=2)
    ),
    max_leaves=6,
)


@st.composite
def annotations(draw):
    """A valid annotation of a video of 20 frames, whose objects are there for the whole span."""
    rng, start = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.integers(0, 18))
    end, tubes = draw(st.integers(start + 1, 20)), []
    for _ in range(draw(st.integers(1, 4))):
        low = rng.uniform(0, 24, (end - start, 2))
        tubes.append(Tube(0, start, np.hstack([low, low + rng.uniform(1, 24, low.shape)]).round(2)))
    return Annotation(
        "a " + draw(st.text(max_size=20)), 100, 50, 10.0, 20, start, end, tuple(tubes)
    )


windows = st.lists(
    st.tuples(st.integers(0, 100), st.integers(1, 50)).map(lambda pair: [pair[0], sum(pair)]),
    min_size=1,
    max_size=6,
)
