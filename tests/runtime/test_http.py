"""What every one of our HTTP servers does."""

import asyncio

from starlette.applications import Starlette
from starlette.routing import Route

from longrein.runtime.http import listen, serving


async def test_a_client_that_leaves_in_the_middle_of_its_body_is_no_error(caplog):
    reading = asyncio.Event()

    async def read(request):
        reading.set()
        await request.body()

    with listen("127.0.0.1", 0) as listener:
        async with serving(Starlette(routes=[Route("/", read, methods=["POST"])]), listener):
            _, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 10\r\n\r\nhalf")
            await reading.wait()
            writer.close()
    assert caplog.messages == []
