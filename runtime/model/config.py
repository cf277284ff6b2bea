"""A model, described in plain values, so that it can be sent to a worker, which then needs no transformers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from runtime.kernels.interface import DeltaShape
from runtime.kernels.quantised import WeightFormat
from runtime.model.loading.checkpoint import EMBEDDING, HEAD, PER_LAYER_TABLE, Checkpoint
from runtime.model.loading.files import Files
from runtime.model.loading.schemes import Scheme
from runtime.model.roles import (
    ATTENTION_ROLES,
    DELTA_ROLES,
    DENSE_ROLES,
    EXPERT_ROLES,
    PER_LAYER_ROLES,
    SHAPES,
    SPARSE_ROLES,
)
from runtime.model.rope import Rope
from runtime.paged_kv.cache import KVLayout

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LEAST_DRAFT_VOCAB = 8192


class LayerKind(NamedTuple):
    """All that may differ from one of a model's layers to another."""

    rope: Rope | None  # None for no rotary embedding
    window: int = 0  # the sliding window, in keys; 0 for full attention
    sparse: bool = False  # The feed-forward is a mixture of experts.
    formats: Mapping[str, WeightFormat] = {}  # each quantised matrix's format, by role
    recurrent: bool = False  # The layer has the gated delta rule or Mamba-2 in place of attention.
    causal: bool = True  # If not, a query sees the later rows of its chunk too.
    lacks: Sequence[str] = ()  # the family's roles that this layer does not have
    sizes: Mapping[str, int] = {}  # the sizes of `ModelConfig` in which this layer differs from the others
    kv_from: int | None = None  # the earlier layer whose KV this one reads, if it has none of its own

    @property
    def has_kv(self) -> bool:
        return not (self.recurrent or "k" in self.lacks)

    def as_adapter(self) -> "LayerKind":
        """The kind of an adapter's layer that is like this one. An adapter has no per-layer embedding."""
        return self._replace(lacks=(*self.lacks, *PER_LAYER_ROLES))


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
    tap_size: int  # the target's hidden size
    head_outputs: int  # the tokens that the drafter's LM head covers
    borrowed_tables: list[str]  # the names of the tables, embedding or head, that the drafter takes from the target
    has_token_offsets: bool = False  # The checkpoint says which token each of the LM head's outputs is.
    fuses: bool = True  # The drafter fuses the taps with its matrix `fc`. Otherwise it reads the final norm's output.
    fusion_bias: bool = False
    norm_all_taps: bool = False  # The taps are normalised as one vector before they are fused.
    norm_each_tap: bool = False  # Each tap is normalised alone before they are fused.
    norm_features: bool = False  # The features are normalised after they are fused.
    norm_before_residual: bool = False  # The residual stream starts from the normalised features.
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
    logit_cap: float = 0.0  # A cap other than 0 turns the logits into cap * tanh(logits / cap).
    gain_offset: float = 0.0  # added to a norm's stored weights
    experts: int = 0
    chosen_experts: int = 0
    expert_size: int = 0
    renormalise: bool = True  # The chosen experts' routing weights sum to 1.
    expert_groups: int = 1  # The experts fall into this many groups: see `Routing`.
    chosen_groups: int = 1  # A token chooses its experts within this many of the groups.
    routed_scale: float = 1.0  # multiplies the routed experts' sum
    latent_size: int = 0  # the width that the routed experts work in, if it is not the stream's
    swiglu_limit: float = 0.0  # `Activation.limit`, for the routed experts
    swiglu_alpha: float = 1.0  # `Activation.alpha`, for the routed experts
    interleaves_experts: bool = False  # An expert's gate and up outputs are stored in turns.
    transposes_experts: bool = False  # Stacked experts are stored as [experts, inputs, outputs].
    normalises_values: bool = False  # Each head's value gets a norm without gains.
    per_layer_size: int = 0  # the width of each layer's own embedding of a token
    per_layer_vocab_size: int = 0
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
    least_step: float = 0.0  # Mamba-2 clamps its step between `least_step` and `most_step`.
    most_step: float = math.inf
    shared_expert_size: int = 0
    overflows_float16: bool = False  # The family's activations are known to overflow float16.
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
            "heads": self.heads,
            "queries": self.heads * self.head_dim,
            "gated_queries": 2 * self.heads * self.head_dim,
            "keys": self.kv_heads * self.head_dim,
            "inner": self.intermediate_size,
            "experts": self.experts,
            "latent": self.latent_size or self.hidden_size,
            "per_layer": self.per_layer_size,
            "expert_inner": self.expert_size,
            "shared_inner": self.shared_expert_size,
            "delta_keys": delta.key_heads * delta.key_dim,
            "delta_values": delta.value_heads * delta.value_dim,
            "delta_heads": delta.value_heads,
            "delta_head": delta.value_dim,
            "conv": self.conv_width,
        }

    def roles(self, kind: LayerKind) -> list[str]:
        """The roles that a layer of that kind has, in the order of `SHAPES`."""
        other_mixer = ATTENTION_ROLES if kind.recurrent else DELTA_ROLES
        other_feed_forward = DENSE_ROLES if kind.sparse else SPARSE_ROLES
        absent = {*other_mixer, *other_feed_forward, *kind.lacks}
        return [role for role in SHAPES if role in self.names and role not in absent]

    def of_layer(self, kind: LayerKind) -> "ModelConfig":
        """The config as a layer of that kind sees it: with its own sizes, and the names of only its own roles."""
        roles = self.roles(kind)
        names = {role: name for role, name in self.names.items() if role in roles}
        return replace(self, names=names, **kind.sizes)  # type: ignore[arg-type]

    @cached_property
    def distinct_layers(self) -> list["ModelConfig"]:
        """`of_layer` for each set of roles and sizes that the model has."""
        kinds = {(*self.roles(kind), *kind.sizes.items()): kind for kind in self.kinds}
        return list(map(self.of_layer, kinds.values()))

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
        """The number formats in words, such as "bfloat16 with int4 weights and int8 KV"."""
        quantised = []
        if self.weight_type:
            quantised.append(f"{self.weight_type} weights")
        if self.kv_cache_dtype != "auto":
            quantised.append(f"{self.kv_cache_dtype} KV")
        return f"{self.dtype_name} with {' and '.join(quantised)}" if quantised else self.dtype_name

    def matrix_bytes(self, format: WeightFormat | None, outputs: int, inputs: int) -> int:
        return format.bytes_of(outputs, inputs) if format else outputs * inputs * self.dtype.itemsize

    def bytes_of(self, kind: LayerKind, experts: int | None = None) -> int:
        """The bytes of a layer's matrices, with all its experts or only that many."""
        own = self.of_layer(kind) if kind.sizes else self
        matrices = [role for role in self.roles(kind) if len(SHAPES[role]) == 2]
        sizes = {role: self.matrix_bytes(kind.formats.get(role), *own.shape(role)) for role in matrices}
        copies = dict.fromkeys(EXPERT_ROLES, experts or self.experts)
        if "v" not in matrices:
            copies["k"] = 2  # The fused matrix holds `k` a second time, in the place of `v`.
        return sum(copies.get(role, 1) * size for role, size in sizes.items())

    def per_layer_bytes(self, layers: int) -> int:
        """The bytes of that many layers' per-layer embeddings."""
        width = layers * self.per_layer_size
        table = self.matrix_bytes(self.table_formats.get(PER_LAYER_TABLE), self.per_layer_vocab_size, width)
        return table + self.matrix_bytes(None, width, self.hidden_size)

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
        """The tokens whose logits a forward computes: the draft vocabulary's, or else all of the head's outputs."""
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

        The default is a quarter of the tokens, or more if their rows of the head have at most an eighth of the bytes
        of `layers` layers. A block drafter reads its head only once a round, so it keeps all tokens.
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
        """The most drafts that one forward on a `draft_block` gives."""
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
        if not (recipe and recipe.fuses):
            return 0
        return self.matrix_bytes(None, self.hidden_size, len(recipe.taps) * recipe.tap_size)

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
        return sum(map(self.bytes_of, self.kinds)) + tables + self.per_layer_bytes(self.layers) + self._joining_bytes

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.name, self.folder, self.tied_head or self.lora_unties, self.files)

    def kv_layout(self, block_size: int, layers: int | None = None) -> KVLayout:
        """The shape of a block of KV with that many layers; by default, with room for all the model's KV."""
        scaled = self.kv_cache_dtype == "int8"
        dtype = torch.int8 if scaled else self.dtype
        layout = KVLayout(layers or 1, self.kv_heads, self.head_dim, dtype, block_size, scaled)
        if layers:
            return layout
        token_bytes = sum(self.kv_layout_of(layer, block_size).token_bytes for layer in self.attention_layers)
        return replace(layout, layers=max(1, layout.layers_for(token_bytes)))

    def kv_layout_of(self, layer: int, block_size: int) -> KVLayout:
        """The shape of one layer's part of a block."""
        kind = self.kinds[layer]
        return (self.of_layer(kind) if kind.sizes else self).kv_layout(block_size, layers=1)

    @property
    def attention_layers(self) -> list[int]:
        """The layers that have KV of their own."""
        return [layer for layer, kind in enumerate(self.kinds) if kind.has_kv]

    @property
    def most_stages(self) -> int:
        """The most pipeline stages. The last one must hold every layer whose KV is shared, and all after it."""
        shared = [kind.kv_from for kind in self.kinds if kind.kv_from is not None]
        return min(shared) + 1 if shared else self.layers

    @property
    def recurrent_layers(self) -> int:
        return sum(kind.recurrent for kind in self.kinds)
