"""Writes TinyGPT's weights in float32 to the file that it is given, for llama.cpp."""

import sys

import gguf

from replica.model import tinygpt
from replica.text import END, PRINTABLE

_MARKERS = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _add_tokenizer(writer: gguf.GGUFWriter) -> None:
    """A token per byte, spelt as GPT-2 spells bytes, and then the markers of a chat."""
    spelling = gguf.vocab.bytes_to_unicode()
    kinds = [gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * len(_MARKERS)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([spelling[byte] for byte in range(256)] + _MARKERS)
    writer.add_token_types(kinds)
    writer.add_token_merges([f"{spelling[255]} {spelling[255]}"])  # one is required: not in UTF-8
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)


def main(path: str) -> None:
    shape = tinygpt.SHAPE
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_context_length(shape.context)
    writer.add_layer_norm_rms_eps(shape.norm_epsilon)
    writer.add_rope_freq_base(tinygpt.ROPE_THETA)
    _add_tokenizer(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, weight in tinygpt.checkpoint().weights.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring dimensions
            halves = weight.view(-1, 2, shape.head_width // 2, shape.width)
            weight = halves.transpose(1, 2).flatten(0, 2)
        if name == "lm_head.weight":  # so that greedy output is printable, as the replica's is
            weight[: PRINTABLE.start] = weight[PRINTABLE.stop :] = 0
        writer.add_tensor(str(names.get_name(name, [".weight"])), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
