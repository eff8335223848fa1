"""The settings of a release are still accepted, but for those whose removal the changelog names."""

import runpy

import pytest
from released import RELEASES, unpack

from mtgrpo_jax.config import resolve
from mtgrpo_jax.old_formats import REMOVED_SETTINGS


@pytest.mark.parametrize("commit", RELEASES)
def test_every_setting_is_accepted_with_its_default_and_each_of_its_choices(commit, tmp_path):
    package = unpack(commit, tmp_path) / "mtgrpo_jax"
    settings, problems = dict(runpy.run_path(str(package / "config.py"))["settings"]()), []
    for name in settings.keys() - REMOVED_SETTINGS:
        spec = settings[name]
        for value in {spec.default, *spec.metadata.get("choices", ())} - {None}:
            section, _, key = name.rpartition(".")
            config = resolve({name: value}, problems.append)  # a value may contradict another setting's default
            assert getattr(getattr(config, section) if section else config, key) in (value, (value,)), name
    assert len(settings) > 100
    assert not [problem for problem in problems if "must be" in problem or "no setting" in problem]
