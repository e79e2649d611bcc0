"""Preparing a replica to finish a stream that another began, after checking that it can."""

from gateway.calls.blame import Blame, Failure
from gateway.calls.call import Call
from gateway.upstream.member import Member
from gateway.wire.continuation import Continuation, as_last_message, template_settings
from gateway.wire.endpoints import Api
from gateway.wire.replies import Transcript


async def resume(call: Call, transcript: Transcript, member: Member, body: bytes) -> Continuation:
    request, said = call.request, (transcript.text or b"").decode()
    await member.identify()  # it may have been replaced between two probes
    if member.model != call.model or not (manner := member.dialect.continues):
        raise Failure(Blame.GATEWAY, "the other replica has changed its model")
    text = said
    if request.api is Api.CHAT and manner.templated:
        settings, asked = template_settings(body), [{"role": "user", "content": "a"}]
        bare, longer, spaced = [
            await member.tokenize(settings | as_last_message(asked, reply), request.credentials)
            for reply in ("a", "a b", "a\n")
        ]
        # A template that closes the message puts an end marker where the longer reply goes on.
        if not (bare and longer and len(longer) > len(bare) and longer[: len(bare)] == bare):
            raise Failure(Blame.GATEWAY, "the model's chat template does not continue a reply")
        if bare == spaced:  # it drops whitespace at the end, as Llama 3's does
            text = said.rstrip() or said
    # An event may carry several tokens, so the count comes from the engine's own tokenizer.
    fields = {member.dialect.tokenize_field: text, "add_special_tokens": False}
    tokens = await member.tokenize(fields, request.credentials)
    count = len(tokens) if tokens else transcript.meter.usage(0).output
    first, trimmed = transcript.first_chunk, said[len(text) :]
    return Continuation(request.api, manner, body, first, text, count, trimmed)
