import asyncio
import inspect

import pytest
from servers.launch import survivors

from mtgrpo_jax.tools import health


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs async tests, with a deadline: a hang is what many of them look for."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    asyncio.run(asyncio.wait_for(test(**arguments), 1200 if pyfuncitem.get_closest_marker("soak") else 180))
    return True


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(health, "_WAIT_FOR_OTHERS", 0.2)


@pytest.fixture
def folder(tmp_path):
    """A folder for server files. No process of theirs may be left when the test ends."""
    yield tmp_path
    assert not survivors(tmp_path)
