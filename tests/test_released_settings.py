"""The settings of a release are still accepted, but for those whose removal the changelog names."""

import json

import pytest
from running import REPOSITORY

from mtgrpo_jax.config import spec_of
from mtgrpo_jax.config.resolving import _checked
from mtgrpo_jax.old_formats import REMOVED_SETTINGS


@pytest.mark.parametrize("release", ["996ef2c", "61549c7"])
def test_every_setting_is_accepted_with_its_default_and_each_of_its_choices(release):
    """Each alone: a value may contradict another setting's default."""
    settings = json.loads((REPOSITORY / "tests/old_work_folders" / release / "settings.json").read_text())
    assert len(settings) > 100
    for name in settings.keys() - REMOVED_SETTINGS:
        spec_of(name)  # refuses an unknown name
        for value in settings[name]:
            assert json.loads(json.dumps(_checked(name, value))) in (value, [value]), name
