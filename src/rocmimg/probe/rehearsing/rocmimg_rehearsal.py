"""What a rehearsal can import, to get further with no GPU and no network. It needs transformers."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from unittest import mock

_END = "<|endoftext|>"
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def tiny_model() -> str:
    """Save a Qwen2 with random weights and a tokenizer of single bytes, and return their folder."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

    folder = tempfile.mkdtemp(prefix="tiny-model-")
    tokens = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, pad_token=_END)
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    config = Qwen2Config(vocab_size=len(tokens), eos_token_id=0, pad_token_id=0, **_SIZES)
    Qwen2ForCausalLM(config).save_pretrained(folder)
    return folder


@contextlib.contextmanager
def pretended_gpu() -> Iterator[None]:
    """Let transformers build a model with flash attention, which it refuses without a GPU.

    It still looks for the backend and imports it. The model stays on the CPU, and cannot be run.
    """
    from transformers.utils import import_utils

    # Its answers about the machine are cached.
    for function in vars(import_utils).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()
    with mock.patch("torch.cuda.is_available", return_value=True):
        yield
