"""Runs in the TRL image, offline: one GRPO step of a tiny random model on the CPU."""

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM
from trl import GRPOConfig, GRPOTrainer

words = ["<pad>", "<eos>", "<unk>", *"abcdefghijklm"]
core = Tokenizer(
    models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>")
)
core.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
)

torch.manual_seed(0)
sizes = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
model = Qwen2ForCausalLM(Qwen2Config(vocab_size=len(words), num_key_value_heads=1, **sizes))
before = model.lm_head.weight.detach().clone()

trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=lambda completions, **_: [float(len(set(text))) for text in completions],
    train_dataset=Dataset.from_dict({"prompt": ["a b", "c d"] * 4}),
    args=GRPOConfig(
        output_dir="/tmp/grpo",
        max_steps=1,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        learning_rate=1e-2,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
    ),
)
steps = trainer.train().global_step
moved = float((model.lm_head.weight - before).abs().max())
print(f"\nsteps={steps} weights_moved={0 < moved < 1}")
