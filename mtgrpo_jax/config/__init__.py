"""The settings, and how a user's values become a checked `Config`."""
# ruff: noqa: F401

from mtgrpo_jax.config.resolving import (
    changed,
    default_config,
    derived_defaults,
    flatten,
    resolve,
    settings,
    spec_of,
    value_type,
)
from mtgrpo_jax.config.sections import (
    DELTA_NET_PROJECTIONS,
    PRESETS,
    PROJECTIONS,
    AlgoConfig,
    CheckpointConfig,
    Config,
    DataConfig,
    EnvConfig,
    EvalConfig,
    JudgeConfig,
    MeshConfig,
    ModelConfig,
    OptimConfig,
    PlanConfig,
    RolloutConfig,
    SftConfig,
    TeacherConfig,
    ToolsConfig,
    TrainConfig,
    VllmConfig,
    setting,
)
