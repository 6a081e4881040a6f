import asyncio
import sys

from omnistvg_jax.cli import quiet


async def read_as_orbax_does():
    try:
        await asyncio.sleep(0)
    except BaseException as error:
        raise Exception("Encountered error while reading array index") from error


class Faulty:
    def __del__(self):
        raise ValueError("a real fault")


def test_an_abandoned_read_prints_nothing_and_a_real_fault_does(monkeypatch):
    printed = []
    monkeypatch.setattr(quiet, "_default_unraisable_hook", lambda u: printed.append(u.exc_value))
    monkeypatch.setattr(sys, "unraisablehook", quiet._ignore_abandoned_tasks)
    read_as_orbax_does().send(None)
    Faulty()
    assert list(map(str, printed)) == ["a real fault"]
