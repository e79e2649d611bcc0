"""Writes TinyGPT's weights in float32 to the file that it is given, for llama.cpp."""

import sys

import gguf

from replica.model import tinygpt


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
    writer.add_tokenizer_model("none")  # its benchmark feeds token ids
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, weight in tinygpt.checkpoint().weights.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring dimensions
            halves = weight.view(-1, 2, shape.head_width // 2, shape.width)
            weight = halves.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(name, [".weight"])), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
