"""A logits processor that lets a prompt dictate its reply. vLLM imports it; the tests do not.

A model this small can neither reason nor call a tool, and its greedy output varies with the batch.
So a prompt with `<say>TEXT</say>` gets exactly TEXT, on any API. The model still runs, and the
scheduler, detokenizer, parsers and server are untouched.

At `<hold>` in TEXT the whole engine pauses for as long as the file $DICTATION_HOLD exists.
"""

import os
import time
from pathlib import Path

from transformers import AutoTokenizer
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class Dictation(AdapterLogitsProcessor):
    def __init__(self, vllm_config, device, is_pin_memory):
        super().__init__(vllm_config, device, is_pin_memory)
        tokenizer = AutoTokenizer.from_pretrained(vllm_config.model_config.tokenizer)
        marks = ["<say>", "</say>", "<hold>", "<|im_start|>", "<|im_end|>"]
        self._open, self._close, self._hold, self._turn, self._end = (
            tokenizer.convert_tokens_to_ids(marks)
        )
        self._heading = len(tokenizer.encode("<|im_start|>assistant\n"))
        self._held = Path(os.environ["DICTATION_HOLD"])

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        return self._dictate

    def _dictate(self, prompt, output, logits):
        if self._open not in prompt:
            return logits
        opened, closed = _last(prompt, self._open), _last(prompt, self._close)
        script, said = prompt[opened + 1 : closed], prompt[closed + 1 :]
        if self._turn in said:  # a chat, whose last message may be a reply to continue
            said = said[_last(said, self._turn) + self._heading :]
        position = len(said) + len(output)
        if self._hold in script:
            while position == script.index(self._hold) and self._held.exists():
                time.sleep(0.01)
            script.remove(self._hold)
        logits.fill_(float("-inf"))
        logits[script[position] if position < len(script) else self._end] = 0
        return logits


def _last(tokens, token):
    return len(tokens) - 1 - tokens[::-1].index(token)
