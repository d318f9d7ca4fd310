"""A TCP proxy that delays the answers of Kafka brokers, and counts what goes through it."""

import asyncio
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial

FETCH, LIST_OFFSETS, METADATA, CONSUMER_GROUP_HEARTBEAT = 1, 2, 3, 68


class SlowProxy:
    """Forwards each port of `routes` to its broker's port. Clients stay on it if the brokers advertise it.

    Each answer arrives `delay_seconds` late, or only those of the API keys in `delay_only`. A connection's
    answers keep their order, as Kafka's protocol requires. A lower delay also frees the answers being held.
    `requests`, `answer_bytes` and `delayed` (answers that were held) are counted by API key.
    """

    def __init__(self, routes):
        self.properties = {"bootstrap.servers": ",".join(f"127.0.0.1:{port}" for port in routes)}
        self.reset()
        self._routes = routes
        self._listeners = {}
        self._connections = {port: set() for port in routes}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="slow-proxy", daemon=True)
        self._thread.start()

    def reset(self):
        self.delay_seconds, self.delay_only = 0, None
        self.requests, self.answer_bytes, self.delayed = Counter(), Counter(), Counter()

    def listen(self, port):
        asyncio.run_coroutine_threadsafe(self._listen(port), self._loop).result()

    def refuse(self, port):
        """End the port's connections and refuse new ones, as a stopped broker does."""
        asyncio.run_coroutine_threadsafe(self._refuse(port), self._loop).result()

    def close(self):
        for port in self._routes:
            self.refuse(port)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _listen(self, port):
        if port not in self._listeners:
            accept = partial(self._accept, port)
            self._listeners[port] = await asyncio.start_server(accept, "127.0.0.1", port, limit=1 << 20)

    async def _refuse(self, port):
        if listener := self._listeners.pop(port, None):
            listener.close()
        for connection in self._connections[port]:
            connection.cancel()
        await asyncio.gather(*self._connections[port], return_exceptions=True)

    def _accept(self, port, from_client, to_client):
        if port not in self._listeners:  # It was accepted just before the port closed.
            to_client.close()
            return
        connection = asyncio.create_task(self._forward(port, from_client, to_client))
        self._connections[port].add(connection)
        connection.add_done_callback(self._connections[port].discard)
        connection.add_done_callback(lambda _: to_client.close())

    async def _forward(self, port, from_client, to_client):
        api_keys, answers = {}, asyncio.Queue()
        with suppress(OSError, EOFError, ExceptionGroup):  # Either side may hang up at any time.
            from_broker, to_broker = await asyncio.open_connection(
                "127.0.0.1", self._routes[port], limit=1 << 20
            )
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._pass_requests(from_client, to_broker, api_keys))
                    tasks.create_task(self._collect_answers(from_broker, answers, api_keys))
                    tasks.create_task(self._pass_answers(answers, to_client))
            finally:
                to_broker.close()

    async def _pass_requests(self, from_client, to_broker, api_keys):
        while True:
            request = await read_frame(from_client)
            api_key, correlation_id = struct.unpack_from(">4xh2xi", request)
            api_keys[correlation_id] = api_key
            self.requests[api_key] += 1
            to_broker.write(request)
            await to_broker.drain()

    async def _collect_answers(self, from_broker, answers, api_keys):
        while True:
            answer = await read_frame(from_broker)
            [correlation_id] = struct.unpack_from(">4xi", answer)
            answers.put_nowait((time.monotonic(), api_keys.pop(correlation_id), answer))

    async def _pass_answers(self, answers, to_client):
        while True:
            arrived, api_key, answer = await answers.get()
            if self._delay_for(api_key):
                while (left := arrived + self._delay_for(api_key) - time.monotonic()) > 0:
                    await asyncio.sleep(min(left, 0.05))
                self.delayed[api_key] += 1
            self.answer_bytes[api_key] += len(answer)
            to_client.write(answer)
            await to_client.drain()

    def _delay_for(self, api_key):
        only = self.delay_only
        return self.delay_seconds if only is None or api_key in only else 0


def proxy_for(nodes, listener):
    return SlowProxy({node.proxy_ports[listener]: node.ports[listener] for node in nodes})


async def read_frame(stream):
    size = await stream.readexactly(4)
    return size + await stream.readexactly(int.from_bytes(size))
