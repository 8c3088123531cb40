"""A local cluster logs nothing when it closes, even while its dashboard is serving a page."""

import asyncio
import logging

from tornado import web, websocket

from dask_sbc.cluster.connect import local_cluster


def test_a_message_from_a_browser_that_is_cut_off_is_not_reported(caplog):
    """Bokeh's handler may be waiting for its document's lock at that moment. This one always waits."""
    received = asyncio.Event()

    class Waiting(websocket.WebSocketHandler):
        async def on_message(self, message):
            received.set()
            await asyncio.Event().wait()

    async def send(scheduler):
        scheduler.http_application.add_application(web.Application([("/waiting", Waiting)]))
        connection = await websocket.websocket_connect(f"ws://127.0.0.1:{scheduler.http_server.port}/waiting")
        await connection.write_message("a change")
        await received.wait()
        return connection

    with local_cluster(None) as cluster:
        _open = cluster.sync(send, cluster.scheduler)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert not logging.getLogger("tornado.application").filters
