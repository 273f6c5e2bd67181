"""A text generation server: an asyncio front end, and any number of batching replicas of distilgpt2 behind one queue.

    for replica in 1 2 3; do python replicas.py replica & done
    python replicas.py front 8000 &
    curl -N '127.0.0.1:8000/generate?prompt=Shared+memory+is'

Replicas can be started and killed at any time. MODEL names another hub id or folder.
"""

import os
import sys

import numpy as np

import tensord

MODEL = os.environ.get("MODEL", "distilbert/distilgpt2")
CHANNEL = "replicas/generate"
LARGEST_BATCH = 8
RESUMPTIONS = 2


def replica():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tensord.transformers import from_pretrained

    # The replicas are the parallelism.
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = from_pretrained(AutoModelForCausalLM, MODEL)
    # Each row of a batch runs for as many steps as the longest.
    longest = model.config.max_position_embeddings // 2

    with tensord.connect().receiver(CHANNEL, group="replicas") as requests, torch.no_grad():
        while True:
            batch = []
            for message in requests.recv_batch(max_size=LARGEST_BATCH, max_wait=0.005):
                request = tensord.unpack(message.value)
                ids = tokenizer.encode(request["prompt"]) + request["so_far"]
                if ids and len(ids) + request["tokens"] <= longest:
                    batch.append((message, ids, request["tokens"]))
                else:
                    message.fail(f"the prompt must not be empty, and with its answer can have {longest} tokens")
            if batch:
                messages, ids, counts = zip(*batch, strict=True)
                stream(messages, counts, next_tokens(model, tokenizer.pad({"input_ids": ids}, return_tensors="pt")))


def next_tokens(model, inputs):
    """Yields each row's likeliest next token, step by step."""
    import torch

    ids, mask, cache = inputs["input_ids"], inputs["attention_mask"], None
    while True:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        yield ids[:, 0].tolist()


def stream(messages, counts, steps):
    """Gives each request its count of tokens, and stops as soon as nobody wants more."""
    wanted = dict(enumerate(counts))
    while wanted := {row: left for row, left in wanted.items() if left and not messages[row].cancelled}:
        tokens = next(steps)
        for row in wanted:
            wanted[row] -= 1
            try:
                messages[row].reply(np.array(tokens[row]), more=wanted[row] > 0)
            except tensord.Timeout:
                messages[row].fail("the caller reads too slowly")
                wanted[row] = 0


async def generate(sender, prompt, tokens):
    """Yields the answer's tokens. If its replica dies halfway, another goes on from there."""
    so_far = []
    for resumptions_left in range(RESUMPTIONS, -1, -1):
        request = tensord.pack({"prompt": prompt, "so_far": so_far, "tokens": tokens - len(so_far)})
        try:
            async for part in sender.stream_async(request, timeout=60):
                so_far.append(int(part.value.numpy()))
                yield so_far[-1]
            return
        except tensord.Unavailable:
            if resumptions_left == 0:
                raise
            print(f"resuming after {len(so_far)} tokens", flush=True)


def front(port):
    import uvicorn
    from fastapi import FastAPI, HTTPException, Query
    from fastapi.responses import StreamingResponse
    from tokenizers.decoders import DecodeStream
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    sender = tensord.connect().sender(CHANNEL, min_receivers=1, retries=1)
    app = FastAPI()

    @app.get("/generate")
    async def respond(prompt: str, tokens: int = Query(20, ge=1)):
        answer, decoder = generate(sender, prompt, tokens), DecodeStream(skip_special_tokens=False)
        try:
            # Until the first token, a failure can still become the response's status.
            first = await anext(answer)
        except tensord.Error as error:
            raise HTTPException(422 if isinstance(error, tensord.Failed) else 503, str(error)) from None

        async def pieces():
            yield decoder.step(tokenizer, first) or ""
            async for token in answer:
                yield decoder.step(tokenizer, token) or ""

        return StreamingResponse(pieces(), media_type="text/plain")

    uvicorn.run(app, host="127.0.0.1", port=port)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["replica"]:
            replica()
        case ["front", port]:
            front(int(port))
        case _:
            sys.exit(__doc__)
