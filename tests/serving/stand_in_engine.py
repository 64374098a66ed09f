"""A stand-in for vLLM on loopback, which runs transformers' own model on the prompt embeddings.

It keeps the contract of vLLM's completions API as far as hopmm uses it, and takes no other field.
"""

import base64
import io
import json
import select
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers as hf

FIELDS = {
    *('model', 'prompt_embeds', 'max_tokens', 'stream', 'stop_token_ids', 'logprobs'),
    *('temperature', 'top_p', 'top_k', 'min_p', 'seed', 'repetition_penalty'),
    *('logprob_token_ids', 'return_token_ids', 'return_tokens_as_token_ids'),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        card = dict(id='llm', max_model_len=self.server.max_model_len)
        if self.is_allowed('/v1/models'):
            self.send(200, {'data': [card]})

    def do_POST(self):
        length = int(self.headers['Content-Length'])
        # A client cancels its other requests when one fails, at any point of theirs.
        with suppress(ConnectionError):
            if len(body := self.rfile.read(length)) == length:
                self.answer(json.loads(body))

    def answer(self, request):
        file = io.BytesIO(base64.b64decode(request['prompt_embeds'], validate=True))
        prompt = torch.load(file, weights_only=True)
        if not self.is_allowed('/v1/completions'):
            return
        assert request.keys() <= FIELDS and request['model'] == 'llm' and request['stream']
        assert prompt.untyped_storage().nbytes() == prompt.nbytes
        if prompt.shape[1:] != self.server.embeddings.weight.shape[1:]:
            return self.send(400, {'error': {'message': 'hidden_size does not match'}})
        self.server.requests.append(request)
        self.send(200, kind='text/event-stream')
        for number, event in enumerate(self.generate(prompt, request)):
            if (event := self.server.before_event(self, request, number) or event) == 'die':
                return
            self.wfile.write(f'data: {json.dumps(event)}\n\n'.encode())
        self.wfile.write(b'data: [DONE]\n\n')

    def generate(self, prompt, request):
        generator = torch.Generator().manual_seed(request.get('seed', 0))
        for _ in range(request.get('max_tokens', 16)):
            with torch.no_grad(), self.server.lock:
                model = self.server.model
                logits = model(inputs_embeds=prompt[None].to(model.dtype)).logits[0, -1].float()
            token = int(logits.argmax())
            if temperature := request.get('temperature', 1):
                token = int((logits / temperature).softmax(0).multinomial(1, generator=generator))
            log_probs = logits.log_softmax(0)
            ids = request.get('logprob_token_ids') or logits.topk(request['logprobs'])[1].tolist()
            top = {f'token_id:{each}': float(log_probs[each]) for each in (token, *ids)}
            told = dict(token_logprobs=[float(log_probs[token])], top_logprobs=[top])
            yield {'choices': [dict(text='?', token_ids=[token], logprobs=told)]}
            if token in request.get('stop_token_ids', ()):
                return
            prompt = torch.cat([prompt, self.server.embeddings(torch.tensor([token])).detach()])

    def wait_for_the_client_to_leave(self):
        readable, *_ = select.select([self.connection], [], [], 60)
        self.server.cancelled += bool(readable)
        return 'die'

    def is_allowed(self, path):
        has_key = self.headers['Authorization'] == (self.server.key and f'Bearer {self.server.key}')
        if not has_key or self.path != path:
            self.send(404 if has_key else 401, {'error': 'No'})
        return has_key and self.path == path

    def send(self, status, body=None, kind='application/json'):
        self.send_response(status)
        self.send_header('Content-Type', kind)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b'')

    def log_message(self, *_):
        pass


@contextmanager
def engine_for(folder, dtype=torch.float32):
    """Its `before_event` may wait, and may return another event, or `die`."""
    auto = hf.AutoModelForCausalLM if folder.name == 'llm' else hf.AutoModelForImageTextToText
    with ThreadingHTTPServer(('127.0.0.1', 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.model, server.lock = auto.from_pretrained(folder).to(dtype), threading.Lock()
        server.embeddings = server.model.get_input_embeddings()
        server.requests, server.cancelled, server.key, server.max_model_len = [], 0, None, 2000
        server.before_event = lambda handler, request, number: None
        server.url = f'http://127.0.0.1:{server.server_port}'
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
