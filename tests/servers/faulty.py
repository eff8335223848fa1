"""A server that misbehaves on a seeded share of its calls, or on request.

It speaks the protocol by hand, both to be able to break it and to restart in milliseconds. Every call adds a JSON line
to the journal. Calls are counted beside it, so a restarted server goes on with the same sequence of draws.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time

FAULTS = ("crash", "hang", "flood", "rubbish", "429")
WRITING = threading.Lock()
notes = []


def tool(name, description, required=(), **marks):
    properties = {key: {"type": "string" if key == "text" else "integer"} for key in required}
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": marks}


TOOLS = [
    tool("add", "Adds two numbers.", ["a", "b"], readOnlyHint=True),
    tool("note", "Keeps a note and lists all notes.", ["text"], destructiveHint=False),
    tool("notes", "Lists all notes.", readOnlyHint=True),
    tool("echo", "Returns the text.", ["text"], destructiveHint=False),
    tool("send_message", "Tells the team.", ["text"], destructiveHint=False),
]


def write(data):
    with WRITING:
        sys.stdout.buffer.write(data if isinstance(data, bytes) else json.dumps(data).encode() + b"\n")
        sys.stdout.buffer.flush()


def text_result(text, error=False):
    return {"result": {"content": [{"type": "text", "text": text}], "isError": error}}


def draw(name, arguments):
    """The fault for this call. An argument `fault` names one, and `times` limits it to the first calls."""
    with WRITING, open(options.journal, "a+") as journal, open(options.journal + ".count", "ab", 0) as count:
        count.write(b".")
        chance = random.Random(f"{options.seed}:{count.tell()}")
        fault = chance.choice(options.faults) if chance.random() < options.rate else ""
        if "fault" in arguments:
            journal.seek(0)
            earlier = sum(json.loads(line)["arguments"] == arguments for line in journal)
            fault = arguments["fault"] if earlier < arguments.get("times", earlier + 1) else ""
        entry = {"tool": name, "arguments": arguments, "fault": fault, "pid": os.getpid(), "time": time.monotonic()}
        journal.write(json.dumps(entry) + "\n")
    return fault


def call(name, arguments):
    fault = draw(name, arguments)
    time.sleep(arguments.get("sleep", 0))
    if fault == "crash":
        print(f"Segmentation fault, with key {os.environ.get('FAULTY_API_KEY')}", file=sys.stderr, flush=True)
        os._exit(11)
    if fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault in ("hang", "freeze"):  # another thread may take the signal, and this one would answer meanwhile
        threading.Event().wait()
    while fault == "endless":
        write(b"x" * 2**20)
    if fault == "disk":  # after the work is done
        return text_result("Disk quota exceeded", error=True)
    if fault == "429":
        return text_result("Upstream answered HTTP 429 Too Many Requests", error=True)
    if fault == "reply":  # the test writes the answer, backwards so that it is no echo
        return json.loads(arguments["reply"][::-1])
    if fault == "rubbish":
        write(b'\xff\xfe\x00 not JSON\n[1, 2]\n{"jsonrpc": "2.0", "id": -1, "result": {}}\n{"half\nno line end')
    if name == "note":
        notes.append(str(arguments["text"]))
    if name == "add" and not all(type(arguments[key]) is int for key in "ab"):
        return text_result("a and b must be whole numbers.", error=True)
    text = {"add": lambda: arguments["a"] + arguments["b"], "echo": lambda: arguments["text"]}.get(name)
    text = str(text()) if text else " ".join(notes)
    if fault == "flood":
        print(("noise " * 200 + "\n") * 200, file=sys.stderr, flush=True)
        for _ in range(100):
            write({"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "noise"}})
        text += " " * 2**21
    return text_result(text)


def answer(request):
    method, params = request["method"], request.get("params") or {}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "faulty", "version": "1"}}
        reply = {"result": {"protocolVersion": params["protocolVersion"], **about}}
    elif method == "tools/list":
        first = {"tools": TOOLS[:2], "nextCursor": "rest"}
        reply = {"result": {"tools": TOOLS[2:] + options.tools} if params.get("cursor") else first}
    elif method == "tools/call":
        reply = call(params["name"], params.get("arguments") or {})
        if (state := params.get("_meta", {}).get("mtgrpo/state")) is not None:  # a list of the tools called
            reply["result"]["_meta"] = {"mtgrpo/state": [*state, params["name"]]}
    else:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    return {"jsonrpc": "2.0", "id": request["id"], **reply}


def serve_stdio():
    if os.path.exists(options.journal + ".down"):
        sys.exit("The database is down.")
    if options.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True, stdin=subprocess.DEVNULL)
    for number, line in enumerate(sys.stdin):
        if "id" not in (request := json.loads(line)):
            continue
        if options.strict and number == 0 and request["method"] != "initialize":
            if options.strict == "answer":
                write(answer(request))
            print("expected initialize", file=sys.stderr)
            sys.exit(options.strict == "fail")
        thread = threading.Thread(target=lambda request=request: write(answer(request)), daemon=True)
        thread.start()
        if options.serial:
            thread.join()
    time.sleep(600 if options.stubborn else 0)
    os._exit(0)


def serve_http():
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.headers["authorization"] == "Bearer wrong-key":
                return self.reply(401)
            if "id" not in request:
                return self.reply(202)
            if options.strict and request["method"] == "server/discover":
                return None  # hangs up
            reply = answer(request)
            if "stream" in reply:  # it begins an answer that can be resumed, and dies
                self.reply(200, b"id: 1\nretry: 200\ndata:\n\n", "text/event-stream")
                os._exit(1)
            is_bare = "status" in reply and "error" not in reply
            self.reply(reply.get("status", 200), b"" if is_bare else json.dumps(reply).encode())

        def reply(self, status, body=b"", kind="application/json"):
            self.send_response(status)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(body)))
            if status == 429:
                self.send_header("retry-after", "1")
            self.end_headers()
            self.wfile.write(body)

    ThreadingHTTPServer(("127.0.0.1", options.port), Handler).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("journal")
    parser.add_argument("--rate", type=float, default=0.0, help="share of calls that meet a fault")
    parser.add_argument("--faults", nargs="+", default=FAULTS, choices=FAULTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stubborn", action="store_true", help="start a daemon; ignore SIGTERM and the end of input")
    parser.add_argument("--tools", type=json.loads, default=[], help="further tools, as the JSON that it lists")
    parser.add_argument("--strict", choices=("fail", "leave", "answer"), help="how it ends unless initialize is first")
    parser.add_argument("--serial", action="store_true", help="take one call at a time")
    parser.add_argument("--port", type=int, help="serve HTTP on loopback instead of stdio")
    options = parser.parse_args()
    serve_http() if options.port else serve_stdio()
