"""What an adapter needs changed in its base's config, such as YaRN. PEFT's own files have no place for that.

The file is one JSON object, as vLLM's `--hf-overrides` and the keywords of `AutoConfig.from_pretrained` take it.
"""

from pathlib import Path

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.files import read_json

OVERRIDES = "hf_overrides.json"


def adapters_yarn_factor(folder: Path) -> float:
    """Returns the `model.yarn_factor` that the adapter in this folder was trained with."""
    if not (path := folder / OVERRIDES).is_file():
        return 1.0
    overrides = read_json(path)
    try:
        return float(overrides.get("text_config", overrides).get("rope_parameters", {}).get("factor", 1))
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{path} must hold an object whose rope_parameters have a number as their factor.") from error
