"""Every setting once: its type, default, help and bounds."""

from dataclasses import dataclass, field
from typing import Any

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
DELTA_NET_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")


def setting(default: Any, help: str, **rules: Any) -> Any:
    """`rules` are `choices`, `least`, `above`, `most` and `below`."""
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class ModelConfig:
    name: str = setting("", "Hub name or folder; random:qwen3, or another architecture, makes a tiny model.")
    dtype: str = setting("auto", "Compute type; auto is bfloat16 on an A100 or later, else float32.",
                         choices=("auto", "float32", "bfloat16"))  # fmt: skip
    init_from: str = setting("", "An earlier run's work folder or checkpoint, or a PEFT adapter, to start from.")
    lora_rank: int = setting(16, "LoRA rank; 0 trains all weights.", least=0)
    lora_alpha: float | None = setting(None, "LoRA scale times the rank; unset is twice the rank.", above=0)
    lora_targets: tuple[str, ...] = setting((*PROJECTIONS, *DELTA_NET_PROJECTIONS),
                                            "Projections that get an adapter, of those that the model has.",
                                            choices=(*PROJECTIONS, *DELTA_NET_PROJECTIONS, "experts"))  # fmt: skip
    recompute: bool | None = setting(
        None, "Recompute each layer in the backward pass; unset keeps its activations where that is faster and fits."
    )
    attention: str = setting("auto", "In training; auto takes the first of triton, cudnn and blockwise that works.",
                             choices=("auto", "blockwise", "cudnn", "triton"))  # fmt: skip
    quantise: str = setting("none", "How the frozen matrices under LoRA are stored.", choices=("none", "nf4", "int8"))
    kernels: bool = setting(True, "Use the Triton kernels on a GPU: for attention, decoding and experts.")
    keep_attention: bool | None = setting(
        None, "Keep the tree kernel's output when recomputing a layer; unset does so where memory allows."
    )
    offload_activations: bool | None = setting(
        None, "Keep what each layer saves for the backward pass in host memory; unset does so where nothing else fits."
    )
    yarn_factor: float = setting(
        1.0, "Stretches the model's positions by this factor with YaRN, in training, sampling and the export.", least=1
    )

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank


@dataclass(frozen=True)
class MeshConfig:
    data: int = setting(1, "Devices that each hold a copy of the weights; -1 takes those left over.", least=-1)
    fsdp: int = setting(
        -1, "Devices that split the weights and the batch; -1 takes as many of those left over as divide the model.",
        least=-1,
    )  # fmt: skip
    tensor: int = setting(1, "Devices that split each matrix product; -1 takes those left over.", least=-1)
    context: int = setting(1, "Devices that split the tokens of one tree; -1 takes those left over.", least=-1)


@dataclass(frozen=True)
class DataConfig:
    train: str = setting("", "Training tasks: a file or a hub data set; unset takes the environment's.")
    eval: str | tuple[str, ...] = setting(
        "", "Held-out tasks, from one such source or several; unset takes the environment's, if it has any."
    )
    prompt_column: str = setting("", "Column that holds the prompt, where it has no usual name; a.b looks inside a.")
    answer_column: str = setting("", "Column that holds the answers, likewise.")
    id_column: str = setting("", "Column that holds the task's id, likewise.")
    hidden_columns: tuple[str, ...] = setting(
        (), "Columns that only hooks and rewards see, and no agent. Answer and solution columns always are."
    )
    shuffle: bool = setting(True, "Shuffle tasks and SFT conversations anew for each epoch.")
    mix: tuple[str, ...] = setting((), "Several sources of training tasks with their weights, as source=number.")
    retire_after: int = setting(
        0, "Skip a task once this many of its groups in a row have succeeded in every episode; 0 never does.",
        least=0, most=255,
    )  # fmt: skip
    revisit: float = setting(0.1, "Share of the retired tasks that are tried again in each epoch.", least=0, most=1)

    @property
    def weights(self) -> dict[str, float]:
        """The sources of training tasks, whether `mix` names them or `train`."""
        parts = (entry.rpartition("=") for entry in self.mix)
        return {self.train: 1.0} if self.train else {source.strip(): float(weight) for source, _, weight in parts}

    @property
    def held_out(self) -> tuple[str, ...]:
        """The sources of `eval`."""
        return self.eval if isinstance(self.eval, tuple) else (self.eval,) if self.eval else ()


@dataclass(frozen=True)
class ToolsConfig:
    servers: str = setting("", "Path of an mcpServers JSON file.")
    include: tuple[str, ...] = setting((), "Offer only these tools (tool, server.tool or a glob); empty offers all.")
    exclude: tuple[str, ...] = setting((), "Tools to leave out, named in the same way.")
    allow: tuple[str, ...] = setting(
        (), "Tools that may do harm and that the model may call, each by its name or as server.*."
    )
    read_only: tuple[str, ...] = setting(
        (), "Tools that only read and whose results never change (tool, server.tool or a glob). Only these are cached."
    )
    stateful: tuple[str, ...] = setting((), "Servers that get a process or HTTP session of their own for each episode.")
    shared: tuple[str, ...] = setting((), "Servers that may write, and that all episodes may share all the same.")
    cache_size: int = setting(
        10_000, "Results of the tools in tools.read_only to keep; 0 turns the cache off.", least=0
    )
    start_timeout: float = setting(60.0, "Seconds for a server to start and list its tools.", above=0)
    call_timeout: float = setting(60.0, "Seconds for one call.", above=0)
    max_concurrency: int = setting(32, "Calls in flight on one server.", least=1)
    max_sessions: int = setting(16, "Episodes that use stateful servers at once; the others wait.", least=1)
    max_result_chars: int = setting(8000, "A longer result is cut, and says so.", least=1)
    rate_limits: tuple[str, ...] = setting((), "Calls a second, as server=number.")
    budgets: tuple[str, ...] = setting((), "Calls for the whole run, resumes included, as server=number.")
    fault_patterns: tuple[str, ...] | None = setting(
        None,
        "Regular expressions for errors that are the server's fault if other calls fail too; "
        "unset covers keys, quota and rate.",
    )
    retries: int = setting(2, "Further tries of a call that met a fault, where repeating it is safe.", least=0)
    fault_patience: float = setting(
        300.0, "Seconds of nothing but faults, of a server or of all episodes, before a run stops.", above=0
    )


@dataclass(frozen=True)
class EnvConfig:
    name: str = setting("", "A bundled environment, or file.py:Name.")
    options: tuple[str, ...] = setting((), "Arguments of the environment, as name=value.")
    system_prompt: str = setting("", "For tasks that have none; unset takes the environment's.")
    rewards: tuple[str, ...] = setting(("exact_match",), "Outcome rewards: names or file.py:function.")
    reward_weights: tuple[float, ...] = setting((), "One for each outcome reward; empty is 1 for all.")
    turn_rewards: tuple[str, ...] = setting((), "Turn rewards: names or file.py:function.")
    turn_reward_weights: tuple[float, ...] = setting((), "One for each turn reward; empty is 1 for all.")
    success: str = setting(
        "",
        "A reward whose value above 0 counts as success. "
        "Unset is the environment's rule, else a single outcome reward of at least 1, else the task's answers.",
    )
    reward_timeout: float = setting(
        60.0, "Seconds for one reward; after that the episode ends with an error, and ranks last.", above=0
    )
    group_rewards: tuple[str, ...] = setting((), "Rewards that see a whole group: judge, names or file.py:function.")
    group_reward_weights: tuple[float, ...] = setting((), "One for each group reward; empty is 1 for all.")
    agent: str = setting("", "Your own agent, as file.py:function. It plays the episodes in place of our loop.")
    agent_command: str = setting("", "Your own agent, as a command line that runs once for each episode.")
    agent_variables: tuple[str, ...] = setting((), "Variables with secret-like names that env.agent_command does get.")
    agent_tool_error: str = setting(
        "", "A regular expression that finds a tool's error in a result that your agent sends over OpenAI's APIs."
    )
    max_agents: int | None = setting(
        None, "Agents that run at once; unset is 512 for env.agent and 16 for env.agent_command.", least=1
    )
    episode_folder: bool = setting(
        False, "Give each episode a new folder with its task's files. Naming ${episodeFolder} turns this on too."
    )
    episode_folder_mib: int = setting(1024, "The most that one episode's folder may hold.", least=1)
    sandbox: bool = setting(True, "Servers and commands that work in an episode's folder can write only there.")
    sandbox_network: bool = setting(False, "Give the sandbox the network, this machine's own services included.")
    sandbox_readable: tuple[str, ...] = setting((), "Further files and folders that the sandbox may read.")

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.agent_command)


@dataclass(frozen=True)
class JudgeConfig:
    """For the group reward `judge`."""

    url: str = setting("", "Base URL of an OpenAI-compatible server, up to and including /v1.")
    model: str = setting("", "The model that judges.")
    rubric: str = setting("", "What makes an episode good: the text itself, or the path of a .md or .txt file.")
    key_variable: str = setting("JUDGE_API_KEY", "Environment variable that holds the server's key, if it needs one.")
    timeout: float = setting(120.0, "Seconds for one request.", above=0)
    retries: int = setting(2, "Further tries after a failure or an answer out of form.", least=0)
    max_concurrency: int = setting(8, "Requests in flight.", least=1)
    context_tokens: int = setting(
        32_768, "The judge's context. Episodes are shortened, or a group is split, to fit it.", least=1024
    )


@dataclass(frozen=True)
class TeacherConfig:
    """For on-policy distillation."""

    name: str = setting("", "Hub name or folder of a teacher that the trainer holds.")
    url: str = setting("", "A running vLLM server as the teacher instead: unix:/path or an HTTP URL.")
    coef: float = setting(1.0, "Weight of the teacher's log-prob minus the policy's in each advantage.", above=0)
    quantise: str = setting("none", "How the matrices of teacher.name are stored.", choices=("none", "nf4", "int8"))

    @property
    def is_set(self) -> bool:
        return bool(self.name or self.url)


@dataclass(frozen=True)
class RolloutConfig:
    engine: str = setting("jax", "The embedded sampler, or the vLLM sidecar.", choices=("jax", "vllm"))
    group_size: int = setting(8, "Episodes for each task.", least=1)
    max_turns: int = setting(4, "Assistant messages in an episode, or your own agent's calls to the model.", least=1)
    max_calls_per_turn: int = setting(8, "Further calls in one message are answered with an error.", least=1)
    max_prompt_tokens: int = setting(
        2048, "Training tasks with a longer first prompt are skipped and counted. Held-out ones are played.", least=1
    )
    max_turn_tokens: int = setting(512, "Sampled tokens in one message.", least=1)
    max_episode_tokens: int = setting(4096, "All tokens of an episode, prompt and tool results included.", least=2)
    episode_timeout: float = setting(
        3600.0, "Seconds for an episode; after that it ends with an error, and ranks last.", above=0
    )
    temperature: float = setting(1.0, "For sampling and for the loss alike.", above=0)
    top_p: float = setting(1.0, "Nucleus sampling; below 1 it biases the gradient.", above=0, most=1)
    thinking: bool = setting(False, "Let a model with a thinking switch think; gpt-oss gets medium effort, not low.")
    max_staleness: int = setting(0, "Versions that an episode may lag behind the trainer; 0 is on-policy.", least=0)
    max_rows: int | None = setting(
        None, "Episodes that the embedded sampler decodes at once; unset is 64, or on a GPU what fits, up to 512.",
        least=1,
    )  # fmt: skip
    cache_tokens: int | None = setting(None, "Size of the embedded sampler's cache; unset fits it to memory.", least=2)
    shorten_results: bool = setting(False, "When the context is full, shorten the oldest tool results and go on.")

    @property
    def longest_prompt(self) -> int:
        return min(self.max_prompt_tokens, self.max_episode_tokens - 1)

    @property
    def rows(self) -> int:
        """`max_rows`, or the CPU's value where no memory plan has settled it."""
        return self.max_rows or 64


@dataclass(frozen=True)
class VllmConfig:
    python: str = setting("", "Python of vLLM's environment; unset takes that of mtgrpo install-vllm.")
    urls: tuple[str, ...] = setting((), "Running servers to use instead of starting any: unix:/path or an HTTP URL.")
    gpus: tuple[int, ...] = setting((), "This host's GPUs for vLLM; empty takes the last ones.", least=0)
    tensor_parallel: int = setting(1, "GPUs for each replica.", least=1)
    replicas: int = setting(1, "Servers on each host.", least=1)
    share_gpus: bool = setting(False, "Train on vLLM's GPUs too; always so when it takes all of them.")
    memory_share: float | None = setting(None, "Of each of its GPUs; unset is 0.9, or 0.3 if shared.", above=0, below=1)
    args: tuple[str, ...] = setting((), "Further arguments for the server. They come last, so they win.")
    snapshot_dir: str = setting(
        "", "Folder for weights on their way to vLLM; unset is shared memory or the work folder."
    )
    start_timeout: float = setting(900.0, "Seconds for a server to become ready, or to load weights.", above=0)
    max_restarts: int = setting(3, "Restarts of a server in a row, with no step between, before a run stops.", least=0)


@dataclass(frozen=True)
class AlgoConfig:
    """Settings that are unset here take the value of the preset."""

    advantage: str = setting("grpo", "How credit is assigned.", choices=("grpo", "outcome", "turn", "gae"))
    preset: str = setting("grpo", "Fills the unset settings below. docs/algorithms.md compares each with its paper.",
                          choices=("grpo", "dapo", "dr_grpo", "gspo", "cispo"))  # fmt: skip
    loss: str = setting(None, "The policy loss.", choices=("clip", "gspo", "cispo"))
    clip_low: float = setting(
        None, "With several updates a batch, the ratio stays above 1 minus this.", least=0, most=1
    )
    clip_high: float = setting(None, "Likewise, it stays below 1 plus this.", least=0)
    trust_region: float = setting(
        None,
        "With vLLM or staleness, a token leaves the policy loss once its probability has moved this far from the "
        "sampler's, in the direction of its advantage; 0 turns that off.",
        least=0,
        most=1,
    )
    denominator: str = setting(
        None,
        "Mean over tokens, over episodes, over prompts (groups), or over episodes of the greatest length.",
        choices=("token", "episode", "prompt", "constant"),
    )
    scale_rewards: bool = setting(None, "Divide advantages by the group's standard deviation; gae always whitens.")
    kl_coef: float = setting(None, "Weight of the KL to the reference; at 0 there is no reference.", least=0)
    drop_cut_off: bool = setting(None, "Leave episodes that reached a token limit out of the loss.")
    replace_rounds: int = setting(None, "Times in a step that groups with equal rewards are replaced.", least=0)
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", least=0)
    minibatches: int = setting(1, "Updates that a batch is split into, by group.", least=1)
    passes: int = setting(1, "Times that a batch is gone through.", least=1)
    reference: str = setting("frozen", "How the reference follows the policy.", choices=("frozen", "copy", "average"))
    reference_every: int = setting(100, "Steps between moves of the reference.", least=1)
    reference_mix: float = setting(0.1, "The policy's share in each move of the average.", above=0, most=1)
    turn_discount: float = setting(1.0, "For turn: what a reward loses for each turn back.", least=0, most=1)
    gamma: float = setting(0.99, "For gae: the discount.", least=0, most=1)
    gae_lambda: float = setting(0.95, "For gae: the trace decay.", least=0, most=1)
    discount_per: str = setting("token", "For gae: when gamma and lambda apply.", choices=("token", "turn"))
    value_coef: float = setting(0.5, "For gae: weight of the value loss.", above=0)
    value_clip: float = setting(0.2, "For gae: how far a value may move in a batch's later updates.", above=0)
    critic_warmup: int = setting(0, "For gae: first steps that train only the value head.", least=0)
    offload_reference: bool = setting(False, "Keep the reference in host memory between its passes.")


_GRPO: dict[str, Any] = {
    "loss": "clip",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "trust_region": 0.2,
    "denominator": "token",
    "scale_rewards": True,
    "kl_coef": 0.0,
    "drop_cut_off": False,
    "replace_rounds": 0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": _GRPO,
    "dapo": _GRPO | {"clip_high": 0.28, "drop_cut_off": True, "replace_rounds": 3},
    "dr_grpo": _GRPO | {"denominator": "constant", "scale_rewards": False},
    "gspo": _GRPO | {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "denominator": "episode"},
    "cispo": _GRPO | {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0, "replace_rounds": 3},
}


def default_learning_rate(lora_rank: int) -> float:
    return 2e-5 if lora_rank else 5e-6


@dataclass(frozen=True)
class OptimConfig:
    learning_rate: float = setting(
        None, "Peak rate of AdamW in GRPO; unset is 2e-5 with LoRA, and 5e-6 for all weights.", least=0
    )
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", least=0)
    decay: str = setting("constant", "The rate after warm-up.", choices=("constant", "linear", "cosine"))
    weight_decay: float = setting(0.0, "Decoupled weight decay, on matrices only.", least=0)
    beta1: float = setting(0.9, "Adam's decay of the mean.", least=0, below=1)
    beta2: float = setting(0.999, "Adam's decay of the variance.", least=0, below=1)
    epsilon: float = setting(1e-8, "Adam adds it to the root of the variance before dividing.", least=1e-30)
    max_grad_norm: float = setting(1.0, "The gradient is scaled down to this norm; 0 turns that off.", least=0)
    name: str = setting("adamw", "adamw_8bit keeps each moment in one byte.", choices=("adamw", "adamw_8bit"))
    offload: bool = setting(False, "Keep Adam's moments in host memory between updates.")


@dataclass(frozen=True)
class SftConfig:
    data: str = setting("", "Conversations to learn from before GRPO; unset takes the environment's, if it has any.")
    steps: int | None = setting(None, "SFT steps; 0 skips SFT. Unset goes by epochs.", least=0)
    epochs: float | None = setting(None, "Passes over the conversations; unset is 2 with sft.data, else 0.", least=0)
    batch_size: int = setting(8, "Conversations in a step.", least=1)
    learning_rate: float = setting(2e-4, "Peak rate of AdamW in SFT.", least=0)
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", least=0)
    decay: str = setting("linear", "The rate after warm-up.", choices=("constant", "linear", "cosine"))
    lora_dropout: float = setting(0.0, "Dropout on the adapters' inputs, in SFT only.", least=0, below=1)


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = setting(
        None, "GRPO steps, wrapping round the tasks; 0 skips GRPO. Unset goes by epochs.", least=0
    )
    epochs: float | None = setting(None, "Passes over the tasks; unset is 1.", least=0)
    groups_per_step: int = setting(8, "Tasks in a step.", least=1)
    micro_batch_tokens: int | None = setting(
        None,
        "Distinct tokens on a device at once; a longer episode goes alone. "
        "Unset is 4,096, or on a GPU what fits, up to 32,768.",
        least=16,
    )
    keep_episodes_gib: float = setting(
        20.0, "The most that stored training episodes take. A step over its share stores a sample of its groups.",
        least=0,
    )  # fmt: skip

    @property
    def runs(self) -> bool:
        return 0 not in (self.steps, self.epochs)

    @property
    def budget(self) -> int:
        """`micro_batch_tokens`, or the CPU's value where no memory plan has settled it."""
        return self.micro_batch_tokens or 4096


@dataclass(frozen=True)
class EvalConfig:
    enabled: bool = setting(True, "Evaluate before GRPO, during it and at the end, if there are held-out tasks.")
    every: int = setting(50, "Steps between evaluations; 0 is only before and after.", least=0)
    temperature: float = setting(1.0, "0 is greedy.", least=0)
    max_tasks: int = setting(512, "A larger held-out set is scored on a seeded sample of this size.", least=1)
    export_best: bool = setting(True, "Keep the model of the best evaluation so far in export_best/.")


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = setting(50, "Steps between checkpoints; 0 saves only at a phase's end and on a stop.", least=0)
    minutes: float = setting(15.0, "The longest time between checkpoints; 0 goes by steps alone.", least=0)
    keep: int = setting(2, "Newest checkpoints to keep.", least=1)


@dataclass(frozen=True)
class PlanConfig:
    """The machine that `mtgrpo plan` reckons with. A run, and `doctor` but for `hosts`, use what they find."""

    gpu: str = setting("h100-80", "Kind of GPU.", choices=("a100-40", "a100-80", "h100-80", "h200-141"))
    gpus: int = setting(1, "GPUs on each host, the sidecar's included.", least=1)
    hosts: int = setting(1, "Hosts.", least=1)


@dataclass(frozen=True)
class Config:
    seed: int = setting(0, "All randomness.", least=0, below=2**32)
    model: ModelConfig = ModelConfig()
    mesh: MeshConfig = MeshConfig()
    data: DataConfig = DataConfig()
    tools: ToolsConfig = ToolsConfig()
    env: EnvConfig = EnvConfig()
    rollout: RolloutConfig = RolloutConfig()
    vllm: VllmConfig = VllmConfig()
    algo: AlgoConfig = AlgoConfig(**_GRPO)
    optim: OptimConfig = OptimConfig(learning_rate=default_learning_rate(ModelConfig.lora_rank))
    sft: SftConfig = SftConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    plan: PlanConfig = PlanConfig()
    judge: JudgeConfig = JudgeConfig()
    teacher: TeacherConfig = TeacherConfig()

    @property
    def samples(self) -> bool:
        """Whether a run needs a sampler: it is more than SFT."""
        return self.eval.enabled or self.train.runs

    @property
    def embeds_sampler(self) -> bool:
        return self.samples and self.rollout.engine == "jax"

    @property
    def uses_vllm(self) -> bool:
        return self.samples and self.rollout.engine == "vllm"
