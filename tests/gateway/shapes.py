"""Replies in the shape of each API, as vLLM writes them."""

import json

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


class Reply:
    """What an engine says to a call. A prompt that ends in part of the reply gets the rest."""

    def __init__(self, call, engine, length):
        self._fields = fields = call.json
        self._api = call.path.rpartition("/v1/")[2]
        self._id = f"id-{engine.port}-{call.number}"
        prompt, said = str(call.prompt), ""
        if fields.get("continue_final_message"):
            said = fields["messages"][-1]["content"]
        elif self._api == "completions":
            prompt, _, said = prompt.partition(">")
        limit = fields.get("max_tokens") or fields.get("max_completion_tokens")
        self.text = engine.text[len(said) : len(said) + limit if limit else length]
        self._finish = "length" if limit else "stop"
        for stop in fields.get("stop") or ():
            if stop in self.text:
                self.text, self._finish = self.text.partition(stop)[0], "stop"
        self._prompt_tokens = len(prompt) + len(said)

    def whole(self):
        if self._api == "embeddings":
            data = [{"object": "embedding", "index": 0, "embedding": [0.25, 0.5]}]
            return {"object": "list", "data": data, "usage": self._usage(0)}
        if self._api == "responses":
            return self._response("completed", self.text)
        if self._api == "messages":
            return self._message(self.text)
        said = {"message": {"role": "assistant", "content": self.text}}
        choice = {"text": self.text} if self._api == "completions" else said
        return self._completion([choice], self._finish, usage=self._usage(len(self.text)))

    def preamble(self):
        if self._api == "responses":
            return [typed("response.created", response=self._response("in_progress", ""))]
        if self._api == "messages":
            block = {"type": "text", "text": ""}
            return [
                typed("message_start", message=self._message("")),
                typed("content_block_start", index=0, content_block=block),
                typed("ping"),
            ]
        role = {"delta": {"role": "assistant", "content": ""}}
        return [] if self._api == "completions" else [event(self._completion([role]))]

    def token(self, position):
        text = self.text[position]
        if self._api == "responses":
            return typed("response.output_text.delta", output_index=0, content_index=0, delta=text)
        if self._api == "messages":
            return typed("content_block_delta", index=0, delta={"type": "text_delta", "text": text})
        running = (
            {"usage": self._usage(position + 1)} if self._asks("continuous_usage_stats") else {}
        )
        return event(self._completion([self._piece(text)], **running))

    def ending(self):
        if self._api == "responses":
            return [typed("response.completed", response=self._response("completed", self.text))]
        if self._api == "messages":
            usage = {"output_tokens": len(self.text)}
            return [
                typed("content_block_stop", index=0),
                typed("message_delta", delta={"stop_reason": "end_turn"}, usage=usage),
                typed("message_stop"),
            ]
        usage = event(self._completion([], usage=self._usage(len(self.text))))
        finish = event(self._completion([self._piece("")], self._finish))
        return [finish, usage, DONE] if self._asks("include_usage") else [finish, DONE]

    def _asks(self, option):
        return (self._fields.get("stream_options") or {}).get(option)

    def _piece(self, text):
        return {"text": text} if self._api == "completions" else {"delta": {"content": text}}

    def _usage(self, output):
        prompt = self._prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }

    def _head(self):
        return {"id": self._id, "model": self._fields.get("model")}

    def _completion(self, choices, finish=None, **more):
        choices = [{"index": 0, **choice, "finish_reason": finish} for choice in choices]
        return {**self._head(), "created": 1, "choices": choices, **more}

    def _response(self, status, text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output = [{"type": "message", "id": "msg", "role": "assistant", "content": content}]
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": len(text)}
        done = {"output": output, "usage": usage} if text else {"output": [], "usage": None}
        return {**self._head(), "object": "response", "status": status, "error": None, **done}

    def _message(self, text):
        content = [{"type": "text", "text": text}] if text else []
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": len(text)}
        head = {**self._head(), "type": "message", "role": "assistant"}
        return {**head, "content": content, "usage": usage}
