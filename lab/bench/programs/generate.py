"""TinyGPT under transformers' `generate`. Prints the seconds that each batch took, as JSON lines.

Its arguments are the prompt and output lengths, then the batch sizes.
"""

import json
import sys
from time import perf_counter
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from replica.model import tinygpt


def load() -> Any:
    shape = tinygpt.SHAPE
    config = AutoConfig.for_model(
        "llama",
        vocab_size=shape.vocabulary,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.ffn_width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=shape.context,
        rms_norm_eps=shape.norm_epsilon,
        eos_token_id=None,
    )
    model = AutoModelForCausalLM.from_config(config)
    model.load_state_dict(tinygpt.checkpoint().weights)
    return model.eval()


def main(prompt: int, output: int, *batches: int) -> None:
    torch.set_num_threads(1)
    model = load()
    for batch in batches:
        tokens = torch.randint(32, 127, (batch, prompt))
        with torch.inference_mode():
            began = perf_counter()
            whole = model.generate(tokens, max_new_tokens=output, do_sample=False)
        print(json.dumps({"pl": batch, "tg": whole.shape[1] - prompt, "t": perf_counter() - began}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
