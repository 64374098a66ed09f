"""A stand-in for an OpenAI-compatible endpoint, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers.append(self.headers)
        self.send(self.server.listing_status, json.dumps({'data': self.server.listing}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers['Content-Length'])))
        case = self.server.read(request)
        self.server.cases.append(case)
        self.server.headers.append(self.headers)
        self.server.requests.append({**request, 'key': self.headers['Authorization']})
        reply = self.server.reply(case)
        self.send(*(reply if isinstance(reply, tuple) else completion(reply)))

    def send(self, status, body, location=None):
        with suppress(ConnectionError):  # the client may have timed out
            self.send_response(status)
            self.send_header('Content-Type', 'application/json')
            self.send_header('Retry-After-Ms', '1')
            if location:
                self.send_header('Location', location)
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def completion(content, finish_reason='stop'):
    message = {'role': 'assistant', 'content': content}
    return 200, json.dumps({'choices': [{'message': message, 'finish_reason': finish_reason}]})


@contextmanager
def judge_endpoint(cache):
    """Its `reply` takes what is to be marked."""

    def read(request):
        (message,) = request['messages']
        (line,) = (line for line in message['content'].split('\n') if line.startswith('{'))
        return json.loads(line)

    with chat_endpoint(read) as server:
        server.reply, server.listing_status = lambda case: '50', 404
        server.flags = ['--judge-url', server.url, '--judge-model', 'stand-in']
        server.flags += ['--judge-cache', str(cache)]
        yield server


@contextmanager
def chat_endpoint(read=dict):
    """Its `reply` takes what `read` makes of a request, and gives text or (status, body[, URL])."""
    with ThreadingHTTPServer(('127.0.0.1', 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.cases, server.requests, server.headers = [], [], []
        server.read, server.listing, server.listing_status = read, [], 200
        server.url = f'http://127.0.0.1:{server.server_port}/v1'
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
