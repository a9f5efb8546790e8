"""The forward pass of the Llama family, on a run of tokens that follows those in the cache."""

from __future__ import annotations

from mil_lower.converters.checkpoint.config import Config
from mil_lower.converters.checkpoint.tensors import EMBEDDING, HEAD, Tensors
from mil_lower.converters.remembering import KEYS, VALUES, ReaderGraph
from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.ops.attention import attention
from mil_lower.graph.types import FLOAT32
from mil_lower.workflow.stages import Generate, Reader


class ForwardPass:
    """Builds `graph`, one of the decoder's functions.

    An origin holds the same ops in every function that has it, so that what is measured in one applies to the others.
    A function without logits lacks the last layer's queries, which is why each projection has origins of its own.
    """

    def __init__(self, config: Config, tensors: Tensors, stage: Generate, function: Reader) -> None:
        self.config, self.tensors, self.count = config, tensors, function.tokens
        self.reader = reader = ReaderGraph(stage, function)
        with located(Origin("RotaryEmbedding", "model.rotary_emb")):
            tables = config.rotary.tables(stage.context + stage.chunk - 1)
            self.angles = [ops.narrow(constant(table, FLOAT32), 0, reader.start, self.count) for table in tables]
        self.graph = reader.finish(self.logits(reader.ids))

    def logits(self, ids: Value) -> Value:
        config, tensors = self.config, self.tensors
        with located(Origin("Embedding", EMBEDDING)):
            x = tensors.look_up(EMBEDDING, ids, config.vocab_size, config.hidden_size)
        for index in range(len(config.windows)):
            layer = f"model.layers.{index}"
            with located(Origin("Attention", f"{layer}.self_attn")):
                x = x + self.attend(f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x), index)
            with located(Origin("MLP", f"{layer}.mlp")):
                x = x + self.mlp(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))
            x.name = layer
        x = self.norm("model.norm", x)
        with located(Origin("Linear", HEAD)):
            return tensors.project(HEAD, x, config.vocab_size)

    def attend(self, name: str, x: Value, index: int) -> Value:
        config = self.config
        q = self.heads(f"{name}.q_proj", x, config.heads)
        k = self.heads(f"{name}.k_proj", x, config.kv_heads)
        v = self.heads(f"{name}.v_proj", x, config.kv_heads)
        if config.qk_norm:
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        with located(Origin("RotaryEmbedding", f"{name}.q_rope")):
            q = ops.rope(q, *self.angles)
        with located(Origin("RotaryEmbedding", f"{name}.k_rope")):
            k = ops.rope(k, *self.angles)
        k, v = self.reader.append(KEYS, index, k), self.reader.append(VALUES, index, v)
        y = attention(q, k, v, causal=True, offset=self.reader.position, window=config.windows[index])
        y = ops.reshape(ops.swapaxes(y, 1, 2), (1, self.count, -1))
        return self.project(f"{name}.o_proj", y, config.hidden_size)

    def heads(self, name: str, x: Value, count: int) -> Value:
        """A projection, as [1, heads, tokens, head size]."""
        y = self.project(name, x, count * self.config.head_dim)
        with located(Origin("Linear", name)):
            return ops.swapaxes(ops.reshape(y, (1, self.count, count, self.config.head_dim)), 1, 2)

    def mlp(self, name: str, x: Value) -> Value:
        gate, up = (
            self.project(f"{name}.{part}", x, self.config.intermediate_size) for part in ("gate_proj", "up_proj")
        )
        return self.project(f"{name}.down_proj", ops.silu(gate) * up, self.config.hidden_size)

    def norm(self, name: str, x: Value) -> Value:
        with located(Origin("RMSNorm", name)):
            return ops.rms_norm(x, -1, self.config.epsilon) * self.tensors.read(f"{name}.weight", x.shape[-1])

    def project(self, name: str, x: Value, width: int) -> Value:
        with located(Origin("Linear", name)):
            y = self.tensors.project(name, x, width)
            if name.rpartition(".")[2] in self.config.biased:
                y = y + self.tensors.read(f"{name}.bias", width)
        y.name = name
        return y
