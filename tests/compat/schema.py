"""One version's proto/tensord.proto, and the two sides of a Hello made from it."""

import os
import socket
import struct
import subprocess
import tempfile

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from support import PATIENCE, child

import tensord


class Schema:
    def __init__(self, source):
        command = ["protoc", f"--proto_path={source}/proto", "--descriptor_set_out=/dev/stdout", "tensord.proto"]
        (self._file,) = descriptor_pb2.FileDescriptorSet.FromString(subprocess.check_output(command)).file
        self._pool = descriptor_pool.DescriptorPool()
        self._pool.Add(self._file)
        self.messages = {message.name for message in self._file.message_type}
        self.fields = {
            f"{message.name}.{field.name}": (field.number, field.label, field.type, field.type_name)
            for message in self._file.message_type
            for field in message.field
        }

    def _class(self, name):
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(f"{self._file.package}.{name}"))

    def _read(self, name, frames):
        return self._class(name).FromString(frames.read(*struct.unpack("<I", frames.read(4))))

    def offered_features(self):
        """Those that today's client names in its Hello."""
        with tempfile.TemporaryDirectory(prefix="tensord-") as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(PATIENCE)
            listener.bind(f"{folder}/socket")
            listener.listen()
            with child(tensord.connect, f"{folder}/socket"):
                connection, _ = listener.accept()
                connection.settimeout(PATIENCE)
                with connection.makefile("rb") as requests:
                    request = self._read("Request", requests)
            # Only now, so that the child has no failure to report.
            connection.close()
        assert request.HasField("hello"), request
        return set(request.hello.features)

    def agreed_features(self, path, offered):
        """Those that the daemon names in its Welcome, to a client that offers these."""
        hello = {"version": 1, "features": offered, "secret": os.urandom(16)}
        request = self._class("Request")(id=1, descriptors=1, hello=hello).SerializeToString()
        lifeline, daemons_end = socket.socketpair()
        with lifeline, daemons_end, socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(PATIENCE)
            connection.connect(path)
            socket.send_fds(connection, [struct.pack("<I", len(request)) + request], [daemons_end.fileno()])
            reply = self._read("Reply", replies)
        assert reply.HasField("welcome"), reply
        return set(reply.welcome.features)
