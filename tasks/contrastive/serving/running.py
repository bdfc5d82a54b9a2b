"""From a model and an index to a running server."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

import uvicorn

from samestep.tasks.common.dual_encoder.encoder import Encoder
from samestep.tasks.contrastive.serving.address import explaining_address
from samestep.tasks.contrastive.serving.app import make_app
from samestep.tasks.contrastive.serving.batching import Batcher
from samestep.tasks.contrastive.serving.catalogue import Catalogue
from samestep.tasks.contrastive.serving.guards import Hosts
from samestep.tasks.contrastive.serving.inputs import Decoder
from samestep.tasks.contrastive.serving.options import ServerOptions


@contextmanager
def listening(
    model: Encoder, catalogue: Catalogue, names: dict[str, str], reserved: socket.socket, args: ServerOptions
) -> Iterator[uvicorn.Server]:
    """Clients can connect from now on, and are answered once the caller runs the server on `reserved`."""
    address, port = reserved.getsockname()[:2]
    hosts = Hosts.of(args.host, address, args.allowed_hosts)
    with (
        closing(Batcher(model, catalogue.index, args.batch_size)) as batcher,
        closing(Decoder(model.preprocessing)) as decoder,
    ):
        batcher.submit("a photo", 1).result()  # the first query reads the weights in, and no user should wait for that
        app = make_app(names, catalogue, batcher, decoder, hosts, round(args.max_request_mb * 2**20))
        with explaining_address(args.host, port):
            reserved.listen(2048)
        # The server must outwait a client's idle connection, or it may close one just as the client uses it again.
        config = uvicorn.Config(
            app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=75, timeout_graceful_shutdown=5
        )
        yield uvicorn.Server(config)
