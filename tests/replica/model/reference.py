"""What transformers says. This runs in that library's own environment, as a child of the tests.

It reads pickled calls of the functions below, and writes back each one's result.
"""

import os
import pickle
import sys
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from replica.model import tinygpt


def write_llama(folder, template):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    bpe.train_from_iterator(["the user asks and the assistant answers about the tide"], trainer)
    PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=280,
        num_hidden_layers=2,
        hidden_size=48,
        intermediate_size=64,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=256,
        initializer_range=0.3,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="40KB")


def tokenizer(folder, method, *arguments, **options):
    return getattr(AutoTokenizer.from_pretrained(folder), method)(*arguments, **options)


def generate(folder, prompt, count):
    whole = _saved(folder).generate(torch.tensor([prompt]), max_new_tokens=count)
    return whole[0, len(prompt) :].tolist()


def logits(tokens, folder=None):
    """After every position, with no cache: of the model in a folder, or else of TinyGPT."""
    model = _saved(folder) if folder else _tinygpt()
    return model(torch.tensor([list(tokens)]), use_cache=False).logits[0]


def _saved(folder):
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


@cache
def _tinygpt():
    config = LlamaConfig(
        vocab_size=260,
        num_hidden_layers=6,
        hidden_size=256,
        intermediate_size=1024,
        num_attention_heads=8,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        tie_word_embeddings=False,
    )
    model = LlamaForCausalLM(config)
    model.load_state_dict(tinygpt.checkpoint().weights)
    return model


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # whatever a library prints must stay out of the results
        while sys.stdin.buffer.peek():
            name, arguments, options = pickle.load(sys.stdin.buffer)
            pickle.dump(globals()[name](*arguments, **options), results)
            results.flush()
