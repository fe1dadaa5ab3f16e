"""One libzmq socket, which takes orders on standard input and answers each with a line."""

import sys

import zmq
from zmq.auth.thread import ThreadAuthenticator

context = zmq.Context()
socket = context.socket(getattr(zmq, sys.argv[1]))
socket.linger = socket.handshake_ivl = 0
socket.sndtimeo = socket.rcvtimeo = 60_000


def parse(word):
    return bytes.fromhex(word[1:]) if word.startswith("x") else int(word)


def obey(verb, *words):
    if verb == "set":
        socket.setsockopt(getattr(zmq, words[0]), parse(words[1]))
    elif verb == "admit":
        authenticator = ThreadAuthenticator(context)
        authenticator.start()
        authenticator.configure_plain("global", {words[0]: " ".join(words[1:])})
        socket.zap_domain, socket.plain_server = b"global", True
        kept.append(authenticator)
    elif verb == "bind":
        socket.bind(words[0])
        return socket.last_endpoint.decode()
    elif verb == "connect":
        socket.connect(words[0])
    elif verb == "send":
        socket.send_multipart([parse(word) for word in words])
    elif verb == "flood":
        for number in range(int(words[0])):
            socket.send(number.to_bytes(int(words[1]), "little"))
    elif verb == "recv":
        return " ".join("x" + part.hex() for part in socket.recv_multipart())
    elif verb == "poll":
        return socket.poll(20)
    return "done"


kept = []
for line in sys.stdin:
    print(obey(*line.split()), flush=True)
