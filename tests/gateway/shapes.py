"""Replies in the shape of each API, as vLLM writes them.

Fields that nothing reads are left out. tests/engines/test_stand_ins.py holds the rest to real vLLM.
"""

import itertools
import json
from http import HTTPStatus

DONE = b"data: [DONE]\n\n"


def event(data, name=None):
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data)}\n\n".encode()


def typed(kind, **fields):
    return event({"type": kind, **fields}, kind)


def chunk(content=None, finish=None, index=0, **delta):
    """One event of a chat stream."""
    delta |= {} if content is None else {"content": content}
    choice = {"index": index, "delta": delta, "finish_reason": finish}
    return event({"id": "scripted", "object": "chat.completion.chunk", "choices": [choice]})


def error(status, message, path):
    name = next((known.phrase for known in HTTPStatus if known == status), "")
    kind = name.replace(" ", "").removesuffix("Error") + "Error"
    if path.endswith("/v1/messages"):
        return {"type": "error", "error": {"type": kind, "message": message}}
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def tokenized(fields):
    """The answer of `/tokenize`. A chat template closes each message, unless it is continued."""
    if "messages" in fields:
        text = "".join(f"{message['content']}\0" for message in fields["messages"])
        text = text[:-1] if fields.get("continue_final_message") else text
    else:
        text = fields.get("prompt") or fields["content"]  # llama.cpp's name
    return {"count": len(text), "tokens": list(map(ord, text))}


def metrics_page(model, figures, kv_tokens):
    labels = f'{{engine="0",model_name="{model}"}}'
    lines = [f"vllm:{name}{labels} {float(value)}\n" for name, value in figures.items()]
    cache = f'vllm:cache_config_info{{engine="0",kv_cache_size_tokens="{kv_tokens}"}} 1.0\n'
    return "".join([*lines, cache])


class Reply:
    """What an engine says to a call. A prompt that ends in part of the reply gets the rest."""

    def __init__(self, call, engine, length):
        self._fields = fields = call.json
        self._api = call.path.rpartition("/v1/")[2]
        self._id = f"id-{engine.port}-{call.number}"
        self._sequence_numbers = itertools.count()
        prompt, said = str(call.prompt), ""
        if fields.get("continue_final_message"):
            said = fields["messages"][-1]["content"]
        elif self._api == "completions":
            prompt, _, said = prompt.partition(">")
        limits = "max_tokens", "max_completion_tokens", "max_output_tokens"
        limit = next(filter(None, map(fields.get, limits)), None)
        self.text = engine.text[len(said) : len(said) + limit if limit else length]
        self._finish = "length" if len(self.text) == limit else "stop"
        for stop in fields.get("stop") or ():
            if stop in self.text:
                self.text, self._finish = self.text.partition(stop)[0], "stop"
        self._prompt_tokens = len(prompt) + len(said)

    def whole(self):
        if self._api == "embeddings":
            data = [{"object": "embedding", "index": 0, "embedding": [0.25, 0.5]}]
            return {**self._head(), "object": "list", "data": data, "usage": self._usage(0)}
        if self._api == "responses":
            return self._response(done=True)
        if self._api == "messages":
            content = [{"type": "text", "text": self.text}]
            return self._message(content, self._stop_reason(), len(self.text))
        said = {"message": {"role": "assistant", "content": self.text}}
        choice = {"text": self.text} if self._api == "completions" else said
        return self._completion([choice], self._finish, usage=self._usage(len(self.text)))

    def preamble(self):
        if self._api == "responses":
            return [
                self._numbered("created", response=self._response(done=False)),
                self._numbered("in_progress", response=self._response(done=False)),
                self._numbered("output_item.added", output_index=0, item=self._item(done=False)),
                self._of_part("content_part.added", part=_output_text("")),
            ]
        if self._api == "messages":
            return [
                typed("message_start", message=self._message([], None, 0)),
                typed("content_block_start", index=0, content_block={"type": "text", "text": ""}),
            ]
        role = {"delta": {"role": "assistant", "content": ""}}
        return [] if self._api == "completions" else [self._chunk(role, 0)]

    def token(self, position):
        text = self.text[position]
        if self._api == "responses":
            return self._of_part("output_text.delta", delta=text)
        if self._api == "messages":
            return typed("content_block_delta", index=0, delta={"type": "text_delta", "text": text})
        # The token that reaches the limit carries the finish reason. A stop is a token of its own.
        at_limit = self._finish == "length" and position == len(self.text) - 1
        piece = {"text": text} if self._api == "completions" else {"delta": {"content": text}}
        return self._chunk(piece, position + 1, "length" if at_limit else None)

    def ending(self):
        output = len(self.text)
        if self._api == "responses":
            return [
                self._of_part("output_text.done", text=self.text),
                self._of_part("content_part.done", part=_output_text(self.text)),
                self._numbered("output_item.done", output_index=0, item=self._item(done=True)),
                self._numbered("completed", response=self._response(done=True)),
            ]
        if self._api == "messages":
            delta = {"stop_reason": self._stop_reason()}
            return [
                typed("content_block_stop", index=0),
                typed("message_delta", delta=delta, usage=self._in_and_out(output)),
                typed("message_stop"),
            ]
        events = []
        if self._finish == "stop":
            nothing = {"text": ""} if self._api == "completions" else {"delta": {}}
            events.append(self._chunk(nothing, output, "stop"))
        if self._asks("include_usage"):
            events.append(event(self._completion([], usage=self._usage(output))))
        return [*events, DONE]

    def _head(self):
        return {"id": self._id, "model": self._fields.get("model")}

    def _in_and_out(self, output):
        return {"input_tokens": self._prompt_tokens, "output_tokens": output}

    # Chat and text completions

    def _asks(self, option):
        return (self._fields.get("stream_options") or {}).get(option)

    def _usage(self, output):
        prompt = self._prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }

    def _chunk(self, choice, output, finish=None):
        counted = self._asks("include_usage") and self._asks("continuous_usage_stats")
        running = {"usage": self._usage(output)} if counted else {}
        return event(self._completion([choice], finish, **running))

    def _completion(self, choices, finish=None, **more):
        kind = "chat.completion.chunk" if self._fields.get("stream") else "chat.completion"
        kind = "text_completion" if self._api == "completions" else kind
        choices = [{"index": 0, **choice, "finish_reason": finish} for choice in choices]
        return {**self._head(), "object": kind, "created": 1, "choices": choices, **more}

    # Responses

    def _numbered(self, kind, **fields):
        return typed(f"response.{kind}", sequence_number=next(self._sequence_numbers), **fields)

    def _of_part(self, kind, **fields):
        return self._numbered(kind, item_id="msg", output_index=0, content_index=0, **fields)

    def _item(self, *, done):
        content, status = ([_output_text(self.text)], "completed") if done else ([], "in_progress")
        head = {"type": "message", "id": "msg", "role": "assistant"}
        return {**head, "status": status, "content": content}

    def _response(self, *, done):
        response = {**self._head(), "object": "response", "incomplete_details": None}
        if not done:
            return response | {"status": "in_progress", "output": [], "usage": None}
        usage = self._in_and_out(len(self.text))
        usage["total_tokens"] = sum(usage.values())
        response |= {"status": "completed", "output": [self._item(done=True)], "usage": usage}
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | cut if self._finish == "length" else response

    # Messages

    def _stop_reason(self):
        return "max_tokens" if self._finish == "length" else "end_turn"

    def _message(self, content, stop_reason, output):
        head = {**self._head(), "type": "message", "role": "assistant", "stop_reason": stop_reason}
        return {**head, "content": content, "usage": self._in_and_out(output)}


def _output_text(text):
    return {"type": "output_text", "text": text, "annotations": []}
