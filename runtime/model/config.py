"""A model, described in plain values, so that it can be sent to a worker, which then needs no transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from runtime.kernels.interface import DeltaShape
from runtime.kernels.quantised import WeightFormat
from runtime.model.families import ATTENTION_ROLES, DELTA_ROLES, DENSE_ROLES, EXPERT_ROLES, SHAPES, SPARSE_ROLES
from runtime.model.loading.checkpoint import EMBEDDING, HEAD, Checkpoint
from runtime.model.loading.files import Files
from runtime.model.loading.schemes import Scheme
from runtime.model.rope import Rope
from runtime.paged_kv.cache import KVLayout

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LEAST_DRAFT_VOCAB = 8192


class LayerKind(NamedTuple):
    rope: Rope | None  # None for no rotary embedding
    window: int = 0  # the sliding window, in keys; 0 for full attention
    sparse: bool = False  # The feed-forward is a mixture of experts.
    formats: Mapping[str, WeightFormat] = {}  # each quantised matrix's format, by role
    recurrent: bool = False  # The layer has the gated delta rule in place of attention.
    causal: bool = True  # If not, a query sees the later rows of its chunk too.


class BlockRecipe(NamedTuple):
    """The rows on which a head such as DFlash makes all of a round's drafts: the last token, and then masks."""

    size: int
    mask_token: int
    first_row: int  # the row that gives the first draft
    has_mask_embedding: bool = False  # The mask has an embedding of its own, and not the table's.
    value_scale: float = 1.0
    interleaved_rope: bool = False


class FeatureRecipe(NamedTuple):
    """How a head gets its features, which are one vector a position from its target's hidden states, and uses them."""

    kind: str  # "eagle3", "mtp" or "dflash"
    taps: list[int]  # the target's layers whose inputs are fused; one past the last means the last's output
    tap_size: int
    head_outputs: int
    borrowed_tables: list[str]  # the names of the tables, embedding or head, that the drafter takes from the target
    has_token_offsets: bool = False  # The checkpoint says which token each of the LM head's outputs is.
    fuses: bool = True  # The drafter fuses the taps with its matrix `fc`. Otherwise it reads the final norm's output.
    fusion_bias: bool = False
    norm_all_taps: bool = False
    norm_each_tap: bool = False
    norm_features: bool = False  # after they are fused
    norm_before_residual: bool = False
    norm_output: bool = False  # The output is normalised before it becomes the next position's features.
    block: BlockRecipe | None = None


@dataclass(frozen=True)
class ModelConfig:
    name: str
    folder: str
    dtype_name: str
    kinds: list[LayerKind]  # one for each layer
    names: dict[str, str]  # the stored names of a layer's tensors, by role
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context: int
    norm_eps: float
    activation: str
    attention_scale: float
    tied_head: bool
    eos_token_ids: list[int]
    sampling_defaults: dict[str, Any]
    biased: list[str] = field(default_factory=list)  # the roles that have a bias
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each branch as it joins the residual stream
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # If it is not 0, the logits become cap * tanh(logits / cap).
    gain_offset: float = 0.0  # added to a norm's stored weights
    experts: int = 0
    chosen_experts: int = 0
    expert_size: int = 0
    renormalise: bool = True  # The chosen experts' routing weights sum to 1.
    lora: str | None = None  # a PEFT adapter to merge: its name or folder
    lora_folder: str | None = None
    lora_unties: bool = False  # The base's head is tied, and the adapter changes only it or only the embedding.
    scheme: Scheme | None = None  # how the checkpoint is quantised, if it is
    quantization: str | None = None  # "int8" or "int4", if a float checkpoint is quantised as it loads
    table_formats: dict[str, WeightFormat] = field(default_factory=dict)  # the embedding's and head's, if quantised
    kv_cache_dtype: str = "auto"
    keeps_all_kv: bool = False  # Layers with windows are cached as those with full attention are.
    draft_vocab_size: int | None = None  # as a drafter: the most tokens that its head covers
    features: FeatureRecipe | None = None
    delta: DeltaShape | None = None  # the shape of the recurrent layers
    conv_width: int = 0
    shared_expert_size: int = 0
    overflows_float16: bool = False
    tokenizer_folder: str | None = None  # a folder that overrides the checkpoint's tokenizer
    chat_template: str | None = None  # a template that overrides the tokenizer's
    tekken_pattern: bool = True  # A Mistral tokenizer splits text as tekken.json says, and not as tokenizer.json does.
    files: Files = field(default_factory=Files)  # the files that an engine has pinned
    updates_fd: int | None = None  # the descriptor of an engine's `UpdateFile`, which overrides the checkpoint

    @property
    def fds(self) -> list[int]:
        """The descriptors that a child process needs to load the model."""
        return self.files.fds + ([] if self.updates_fd is None else [self.updates_fd])

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    @property
    def sizes(self) -> dict[str, int]:
        """The value of each size that `SHAPES` names."""
        delta = self.delta or DeltaShape(0, 0, 0, 0)
        return {
            "one": 1,
            "hidden": self.hidden_size,
            "head": self.head_dim,
            "queries": self.heads * self.head_dim,
            "gated_queries": 2 * self.heads * self.head_dim,
            "keys": self.kv_heads * self.head_dim,
            "inner": self.intermediate_size,
            "experts": self.experts,
            "expert_inner": self.expert_size,
            "shared_inner": self.shared_expert_size,
            "delta_keys": delta.key_heads * delta.key_dim,
            "delta_values": delta.value_heads * delta.value_dim,
            "delta_heads": delta.value_heads,
            "delta_head": delta.value_dim,
            "conv": self.conv_width,
        }

    def roles(self, kind: LayerKind) -> list[str]:
        other_mixer = ATTENTION_ROLES if kind.recurrent else DELTA_ROLES
        other_feed_forward = DENSE_ROLES if kind.sparse else SPARSE_ROLES
        return [role for role in SHAPES if role in self.names and role not in (*other_mixer, *other_feed_forward)]

    def shape(self, role: str) -> tuple[int, ...]:
        sizes = self.sizes
        return tuple(sizes[size] for size in SHAPES[role])

    def unquantised(self) -> "ModelConfig":
        """The same model with floats in memory, whatever the checkpoint stores."""
        kinds = [kind._replace(formats={}) for kind in self.kinds]
        return replace(self, kinds=kinds, quantization=None, table_formats={}, kv_cache_dtype="auto")

    @property
    def weight_type(self) -> str | None:
        """The name of the weights' quantisation, or None for floats."""
        return self.scheme.name if self.scheme else self.quantization

    @property
    def precision(self) -> str:
        weights = f" with {self.weight_type} weights" if self.weight_type else ""
        kv = "" if self.kv_cache_dtype == "auto" else f" {'and' if weights else 'with'} {self.kv_cache_dtype} KV"
        return self.dtype_name + weights + kv

    def matrix_bytes(self, format: WeightFormat | None, outputs: int, inputs: int) -> int:
        return format.bytes_of(outputs, inputs) if format else outputs * inputs * self.dtype.itemsize

    def bytes_of(self, kind: LayerKind, experts: int | None = None) -> int:
        """The bytes of a layer's matrices, with all its experts or only that many."""
        matrices = (role for role in self.roles(kind) if len(SHAPES[role]) == 2)
        sizes = {role: self.matrix_bytes(kind.formats.get(role), *self.shape(role)) for role in matrices}
        copies = dict.fromkeys(EXPERT_ROLES, experts or self.experts)
        return sum(copies.get(role, 1) * size for role, size in sizes.items())

    @cached_property
    def layer_bytes(self) -> int:
        """The bytes of weights that one token reads in a layer, on average."""
        return sum(self.bytes_of(kind, self.chosen_experts) for kind in self.kinds) // self.layers

    @property
    def embedding_bytes(self) -> int:
        return self.matrix_bytes(self.table_formats.get(EMBEDDING), self.vocab_size, self.hidden_size)

    @property
    def head_name(self) -> str:
        """The name of the tensor that serves as the head."""
        return EMBEDDING if self.tied_head else HEAD

    @property
    def head_outputs(self) -> int:
        return self.features.head_outputs if self.features else self.vocab_size

    @property
    def head_bytes(self) -> int:
        return self.matrix_bytes(self.table_formats.get(self.head_name), self.head_outputs, self.hidden_size)

    @property
    def covered_tokens(self) -> int:
        return min(self.draft_vocab_size or self.vocab_size, self.head_outputs)

    @property
    def covered_head_bytes(self) -> int:
        return self.matrix_bytes(self.table_formats.get(self.head_name), self.covered_tokens, self.hidden_size)

    @property
    def draft_head_bytes(self) -> int:
        """The bytes of a drafter's reduced head, which is a copy beside the whole one; 0 if it has none."""
        return self.covered_head_bytes if self.covered_tokens < self.head_outputs else 0

    def as_drafter(self, draft_vocab_size: int | None = None, layers: int = 1) -> "ModelConfig":
        """The same model with a draft vocabulary of `draft_vocab_size` tokens.

        The default is a quarter of the tokens, or more while the head reads an eighth as much as `layers` layers do.
        A block drafter reads its head only once a round, so it keeps them all.
        """
        cheap_tokens = layers * self.layer_bytes * self.vocab_size // (8 * self.head_bytes)
        default = self.vocab_size if self.draft_block else max(_LEAST_DRAFT_VOCAB, self.vocab_size // 4, cheap_tokens)
        return replace(self, draft_vocab_size=draft_vocab_size or default)

    @property
    def is_mtp(self) -> bool:
        return self.features is not None and self.features.kind == "mtp"

    @property
    def draft_block(self) -> int:
        """The rows of the one forward that makes a round's drafts; 0 if each draft takes a forward."""
        return self.features.block.size if self.features and self.features.block else 0

    @property
    def block_drafts(self) -> int:
        """The most drafts that such a block gives."""
        return self.draft_block - self.features.block.first_row if self.features and self.features.block else 0

    @property
    def lead(self) -> int:
        """How many first tokens a drafter skips: one if it pairs each token with the features of the token before."""
        return 1 if self.features else 0

    def usual_reading(self, max_depth: int) -> int:
        """The most tokens that a drafter must read to catch up after a round of its own drafts.

        A draft model lacks only its last draft and the target's token. A drafter that reads features reads every
        accepted token again, since the target's true features replace the ones that it guessed.
        """
        return max_depth + 1 if self.features else 2

    @property
    def feature_bytes(self) -> int:
        """The bytes of a drafter's features that its target's cache keeps for each token."""
        return self.hidden_size * self.dtype.itemsize if self.features else 0

    @property
    def fusion_bytes(self) -> int:
        """The bytes of a head's `fc`, which the target's last stage holds."""
        recipe = self.features
        return (
            self.matrix_bytes(None, self.hidden_size, len(recipe.taps) * recipe.tap_size)
            if recipe and recipe.fuses
            else 0
        )

    @property
    def _joining_bytes(self) -> int:
        """The bytes with which a head joins features to an embedding: `mtp`'s `fc`, or EAGLE-3's wider attention."""
        if not self.features or self.draft_block:
            return 0
        if self.is_mtp:
            return self.matrix_bytes(None, self.hidden_size, 2 * self.hidden_size)
        return sum(self.matrix_bytes(self.kinds[0].formats.get(role), *self.shape(role)) for role in "qkv")

    @property
    def step_bytes(self) -> int:
        """The bytes of weights that one token reads in a whole forward."""
        return self.layers * self.layer_bytes + self.covered_head_bytes

    @cached_property
    def weight_bytes(self) -> int:
        tables = self.embedding_bytes + (0 if self.tied_head else self.head_bytes) + self.draft_head_bytes
        return sum(map(self.bytes_of, self.kinds)) + tables + self._joining_bytes

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.name, self.folder, self.tied_head or self.lora_unties, self.files)

    def kv_layout(self, block_size: int, layers: int | None = None) -> KVLayout:
        """The shape of a block of KV with that many layers; by default, with all that have attention."""
        scaled = self.kv_cache_dtype == "int8"
        dtype = torch.int8 if scaled else self.dtype
        layers = layers or max(1, len(self.attention_layers))
        return KVLayout(layers, self.kv_heads, self.head_dim, dtype, block_size, scaled)

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer, kind in enumerate(self.kinds) if not kind.recurrent]

    @property
    def recurrent_layers(self) -> int:
        return sum(kind.recurrent for kind in self.kinds)
